//! URLs, and the schema.

use futures_util::future::join_all;
use onceward::store::{Reply, StoreErrorKind};
use onceward_sql::{SqlStore, Table};

use crate::fixture::*;

pub(crate) async fn ten_instances_start_together<S: Subject>() {
    let folder = tempfile::tempdir().unwrap();
    let (url, first) = (S::new_url(&folder), claim());
    let mut applied = 0;
    for store in join_all((0..10).map(|_| S::open(&url))).await {
        applied += usize::from(store.unwrap().apply(&[duplicate(&first)]).await.unwrap() == [Reply::Applied]);
    }
    assert_eq!(applied, 1);
}

pub(crate) async fn a_newer_schema_is_refused<S: Subject>() {
    let fixture = Fixture::<S>::new().await;
    fixture.sql("INSERT INTO onceward_records_schema VALUES (99)").await;
    let error = S::open(&fixture.url).await.unwrap_err();
    assert_eq!(error.kind(), StoreErrorKind::Setup);
    assert!(error.to_string().contains("version 99, which is newer"), "{error}");
}

pub(crate) fn with_option(url: &str, option: &str) -> String {
    format!("{url}{}{option}", if url.contains('?') { '&' } else { '?' })
}

pub(crate) async fn the_table_can_be_named<S: Subject>() {
    let (fixture, op) = (Fixture::<S>::new().await, claim());
    for name in ["order".to_owned(), "L".repeat(48)] {
        let named = S::open(&with_option(&fixture.url, &format!("table={name}"))).await.unwrap();
        assert_eq!(named.apply(&[duplicate(&op)]).await.unwrap(), [Reply::Applied]);
        assert!(named.location().ends_with(&format!("table={name}")));
        assert_eq!(named.sweep(10).await.unwrap(), 0);
    }
    assert_eq!(fixture.read(&op).await, Reply::Absent);
}

pub(crate) async fn the_printed_ddl_can_be_applied_twice<S: Subject>() {
    let fixture = Fixture::<S>::new().await;
    let ddl = SqlStore::ddl(&with_option(&fixture.url, "table=printed")).unwrap();
    fixture.sql(&ddl).await;
    fixture.sql(&ddl).await;
    assert_eq!(fixture.sql("SELECT max(version) - count(*) + 1 FROM printed_schema").await, 1);
    assert_eq!(fixture.sql("SELECT count(*) FROM printed").await, 0);
}

pub(crate) async fn a_store_opens_from_a_pool<S: Subject>() {
    let fixture = Fixture::<S>::new().await;
    let (op, pool) = (mark(new_id()), fixture.store.pool());
    let store = S::from_pool(&pool).await.unwrap();
    pool.close().await;
    assert_eq!(store.apply(std::slice::from_ref(&op)).await.unwrap(), [Reply::Applied]);
    assert!(is_done(&fixture.read(&op).await));
    let durability = store.durability().await.unwrap();
    assert!(durability.durable, "{}", durability.detail);
}

#[test]
fn names_must_be_identifiers() {
    for name in ["", "1st", "a b", "a\"b", "a`b", "a;b", "a.b", "é", &"n".repeat(64)] {
        assert!(Table::new(name).is_err(), "{name}");
        assert!(Table::default().in_schema(name).is_err(), "{name}");
    }
    assert!(
        SqlStore::ddl("postgres://db/app?table=a%22b").unwrap_err().to_string().contains("name of a table")
    );
    assert!(SqlStore::ddl("sqlite:x.db?schema=a").unwrap_err().to_string().contains("no schemas"));
}

#[test]
fn schemes_are_read_as_people_write_them() {
    for (url, table) in [
        ("postgresql://db/app?schema=ops&table=keys", "\"ops\".\"keys\""),
        (" POSTGRES://u:p@db/app?user=me@corp\n", "\"onceward_records\""),
        ("mariadb://db/app?table=keys", "`keys`"),
        ("sqlite3:x.db", "\"onceward_records\""),
    ] {
        assert!(
            SqlStore::ddl(url).unwrap().contains(&format!("CREATE TABLE IF NOT EXISTS {table} (")),
            "{url}"
        );
    }
}

#[test]
fn an_unknown_option_is_refused_by_name_and_its_value_is_not_shown() {
    for (scheme, name) in
        [("postgres", "sslpassword"), ("mysql", "sslcipher"), ("mysql", "tabel"), ("mysql", "user")]
    {
        let error = SqlStore::ddl(&format!("{scheme}://u:p@db/app?{name}=hunter2")).unwrap_err().to_string();
        assert!(error.contains(&format!("{name:?}")) && !error.contains("hunter2"), "{error}");
    }
    let error = SqlStore::ddl("postgres://u:1?hunter2=x@db/app").unwrap_err().to_string();
    assert!(!error.contains("hunter2"), "{error}");
    SqlStore::ddl("postgres://db/app?sslmode=require&options[search_path]=ops&application_name=shop")
        .unwrap();
    SqlStore::ddl("mysql://db/app?ssl-mode=required&charset=utf8mb4&socket=/run/mysqld.sock").unwrap();
}

#[tokio::test]
async fn a_bad_url_never_shows_its_password() {
    let port = onceward_servers::free_port();
    for scheme in ["postgres://", "mysql://", "postgres:", "oracle://", ""] {
        for password in ["hunter2", "1/hunter2", "1?hunter2", "1#hunter2", "hunter2/x", "%ffhunter2"] {
            let error = SqlStore::open(&format!("{scheme}127.0.0.1:{password}@127.0.0.1:{port}/app"))
                .await
                .unwrap_err();
            assert!(!format!("{error} {error:?}").contains("hunter2"), "{error}");
        }
    }
}

#[tokio::test]
async fn an_error_keeps_the_drivers_own_as_a_source() {
    let url = format!("mysql://app:hunter2@127.0.0.1:{}/app", onceward_servers::free_port());
    let error = SqlStore::open(&url).await.unwrap_err();
    let mut chain = std::iter::successors(Some(&error as &dyn std::error::Error), |error| (*error).source());
    assert!(chain.any(|cause| cause.is::<sqlx::Error>()), "{error:?}");
    assert!(!format!("{error:?}").contains("hunter2"), "{error:?}");
}
