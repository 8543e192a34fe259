use onceward::store::StoreErrorKind;
use onceward_redis::RedisOptions;

use crate::support::assert_has;

#[test]
fn urls_are_read_as_people_write_them_and_shown_without_secrets() {
    for (url, shown) in [
        ("redis://db", "redis://db:6379/0"),
        (" REDIS://:s3cret@db:1/3/?volatile=True&\n", "redis://db:1/3"),
        ("valkeys://default:s3cret@db:1", "rediss://db:1/0"),
        ("valkey+cluster://a:1", "redis+cluster://a:1"),
        ("redis://db?family=0&protocol=3&socket_timeout=5&db=4", "redis://db:6379/4"),
        ("redis://:s3cret=@db:10000?ssl=True&ssl_cert_reqs=CERT_REQUIRED", "rediss://db:10000/0"),
        ("rediss://app:s3@cret@db/", "rediss://db:6379/0"),
        ("redis+cluster://app:s3,cret@a:1, b", "redis+cluster://a:1,b:6379"),
        ("rediss+cluster://a:1/0", "rediss+cluster://a:1"),
        ("redis+sentinel://:s3cret@a,b:2/main", "redis+sentinel://a:26379,b:2/main/0"),
        ("rediss+sentinel://a/my%2Dmain/2?sentinel_password=s3cret", "rediss+sentinel://a:26379/my-main/2"),
    ] {
        let options: RedisOptions = url.parse().unwrap();
        assert_eq!(format!("{options} {options:?}"), format!("{shown} {shown}"));
    }
    assert!("redis+cluster://[::1]:7000,[::1]:7001".parse::<RedisOptions>().is_ok());
}

#[test]
fn a_bad_url_is_an_error_that_names_the_cause_and_no_password() {
    for (url, cause) in [
        ("db:6379", "must start with"),
        ("redis+ring://:s3cret@db", "must start with"),
        ("redis://", "host"),
        ("redis://app:s3cret", "port"),
        ("redis://s3cret@db", "no password"),
        ("redis://:a/s3cret@db", "%2F"),
        ("redis://:1?s3cret@db", "%3F"),
        ("redis://:a#s3cret@db", "%23"),
        ("redis://:s3cret@db?volatle=true", "unknown option \"volatle\""),
        ("redis://db?volatile=maybe", "true or false"),
        ("rediss://db?ssl=false", "asks for TLS"),
        ("redis://db?tls=true&ssl=false", "asks for TLS"),
        ("redis://db?ssl_cert_reqs=required", "need TLS"),
        ("rediss://db?ssl_cert_reqs=none", "always verified"),
        ("rediss://db?ssl_min_version=1.3", "unknown option"),
        ("redis://db?appendfsync=everysec", "only be always"),
        ("redis://db/1?db=2", "different databases"),
        ("redis://db/first", "must be a number"),
        ("redis://a,b", "redis+cluster://"),
        ("redis+cluster://a/1", "only database 0"),
        ("redis+sentinel://a", "service is missing"),
        ("redis+sentinel://a/main?sentinel_password=a&s3cret", "%26"),
        ("redis://db?sentinel_password=s3cret", "need redis+sentinel://"),
        ("redis://db?ca_file=Cargo.toml", "need TLS"),
        ("rediss://db?ca_file=missing.pem", "missing.pem"),
        ("rediss://db?cert_file=Cargo.toml", "go together"),
    ] {
        let error = url.parse::<RedisOptions>().unwrap_err();
        assert_eq!(error.kind(), StoreErrorKind::Setup);
        assert_has(&error.to_string(), &[cause]);
        assert!(!format!("{error:?}").contains("s3cret"), "{error}");
    }
}
