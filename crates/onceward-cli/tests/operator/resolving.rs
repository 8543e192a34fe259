//! The answer that `keys resolve` gives, and how long it is kept.

use std::time::Duration;

use onceward::{Error, Policy};

use crate::site::{Ran, Site, TimedOut, info, lose, lose_calls};
use crate::support::{RUNTIME, new_key};

const HOUR: Duration = Duration::from_secs(3600);

on_every_store!(each_kind_of_record_takes_only_its_own_kind_of_answer, a_resolved_step_lets_the_rest_run);

fn each_kind_of_record_takes_only_its_own_kind_of_answer(site: Site) {
    let (proxy, engine) = (site.launch().start(), site.engine());
    lose(proxy.post("request"));
    lose_calls(&engine, Policy::new(), ["call"]);
    site.run(&["keys", "resolve", "request", "--result", "1"]).exits(4).says("--status");
    site.run(&["keys", "resolve", "call", "--status", "200"]).exits(4).says("--result");
    site.run(&["keys", "resolve", "call", "--result", "receipt"]).exits(2).says("needs its quotes");
    assert_eq!(site.keys(&["--state", "unknown"]), ["call", "request"]);

    site.run(&["keys", "resolve", "call", "--result", &i128::MIN.to_string()]).exits(0);
    let charge = engine.operation("charge", Policy::new()).unwrap();
    let retry = charge.call("call").run(async |_| Ok::<i128, TimedOut>(0));
    assert_eq!(RUNTIME.block_on(retry).unwrap(), i128::MIN);
}

fn a_resolved_step_lets_the_rest_run(site: Site) {
    let order = site.engine().operation("order", Policy::new()).unwrap();
    let place = |reserved: u32, charged: Result<u32, TimedOut>| {
        RUNTIME.block_on(order.call("k").run(async |attempt| {
            let reserved = attempt.step("reserve", async |_| Ok(reserved)).await?;
            let charged = attempt.step("charge", async |_| charged).await?;
            Ok::<_, Error<TimedOut>>([reserved, charged, attempt.step("mail", async |_| Ok(3)).await?])
        }))
    };
    place(1, Err(TimedOut)).unwrap_err();
    site.run(&["keys", "show", "k"]).exits(0).says("finished step  reserve\nopen step      charge");

    let resolve = |step| site.run(&["keys", "resolve", "k", "--step", step, "--result", "2"]);
    resolve("reserve").exits(4).says("no open step \"reserve\"");
    resolve("charge").exits(0).says("a retry goes on");
    assert_eq!(site.keys(&["--state", "failed"]), ["k"]);
    assert_eq!(place(8, Ok(9)).unwrap(), [1, 2, 3]);
}

#[test]
fn a_response_is_replayed_as_it_was_given() {
    let site = Site::sqlite();
    let proxy = site.launch().start();
    site.world.write("saved.json", "\u{feff}{\"id\": 7}\r\n");
    let (json, text) = (Some("application/json"), Some("text/plain; charset=utf-8"));
    let cases: [(&[&str], &[u8], &[u8], _); 7] = [
        (&[], b"", b"", None),
        (&["--body", "[1.50, 9007199254740993]"], b"", b"[1.50, 9007199254740993]", json),
        (&["--body", "-5 € back"], b"", "-5 € back".as_bytes(), text),
        (
            &["--body", "{}", "-H", "content-TYPE:application/hal+json"],
            b"",
            b"{}",
            Some("application/hal+json"),
        ),
        (&["--body-file", "saved.json"], b"", b"{\"id\": 7}\r\n", json),
        (
            &["--body-file", "-", "--header", "Content-Type: image/png"],
            b"\x89P\0",
            b"\x89P\0",
            Some("image/png"),
        ),
        (&["--body", "ok", "--header", "Content-Length: 99"], b"", b"ok", text),
    ];
    for (flags, input, body, content_type) in cases {
        let key = new_key();
        lose(proxy.post(&key));
        let resolve = ["keys", "resolve", &key, "--status", "402", "-H", "Link: <a:b>", "-H", "Link: <c:d>"];
        Ran::of(site.command(&resolve).args(flags), input).exits(0);
        let retry = proxy.post(&key).send();
        assert_eq!((retry.status, &retry.body[..], retry.header("content-type")), (402, body, content_type));
        assert_eq!(Vec::from_iter(retry.headers.get_all("link")), ["<a:b>", "<c:d>"]);
    }
}

#[test]
fn a_slip_in_the_answer_changes_nothing() {
    let site = Site::sqlite();
    let proxy = site.launch().start();
    lose(proxy.post("k"));
    site.world.write("small.toml", "[defaults]\nlimits = { response = 4 }");
    site.world.write("none.toml", "[defaults]\nstore_body = false");
    site.world.write("utf16.json", b"\xff\xfe{\0}\0");
    let cases: [(&[&str], _, _); 14] = [
        (&[], 2, "--status"),
        (&["--body", "x"], 2, "--status"),
        (&["--status", "101"], 2, "200 to 599"),
        (&["--status", "200", "--result", "1"], 2, "cannot be used with"),
        (&["--status", "200", "--step", "charge"], 2, "cannot be used with"),
        (&["--status", "204", "--body", "x"], 2, "has no body"),
        (&["--status", "200", "--body", "{id: 7}"], 2, "starts like JSON"),
        (&["--status", "200", "--header", "A: b\r\nSet-Cookie: c"], 2, "on one line"),
        (&["--status", "200", "--ttl", "0s"], 2, "at least 1ms"),
        (&["--status", "200", "--body-file", "utf16.json"], 2, "not UTF-8"),
        (&["--status", "200", "--body-file", "absent.json"], 1, "absent.json"),
        (&["--status", "200", "--body-file", "-"], 1, "it is empty"),
        (&["--status", "200", "--body", "12345", "-c", "small.toml"], 4, "limits.response"),
        (&["--status", "200", "--body", "secret", "-c", "none.toml"], 4, "store_body"),
    ];
    for (flags, code, cause) in cases {
        site.run(&[&["keys", "resolve", "k"], flags].concat()).exits(code).says(cause);
    }
    assert_eq!(site.record("k")["state"], "unknown");
}

#[test]
fn an_answer_is_kept_for_its_routes_ttl() {
    let site = Site::sqlite();
    let (proxy, engine) = (site.launch().start(), site.engine());
    let config = r#"
        defaults = { ttl = "2h" }
        profiles.long = { ttl = "3 days" }
        routes = [{ path = "/pay/{id}/capture", profile = "long" }, { path = "/pay/own/capture", ttl = "5h" }]"#;
    site.world.write("routes.toml", config);
    let hours_kept = |key: &str, flags: &[&str]| {
        site.run(&[&["keys", "resolve", key, "--config", "routes.toml"], flags].concat()).exits(0);
        let record = info(&engine, key);
        record.expires_at.since(record.lease_until).div_duration_f64(HOUR)
    };

    let cut_short = format!("/pay/{}/capture", "7".repeat(300));
    for (path, hours) in
        [("/pay/7/capture", 72.0), ("/pay/own/capture", 5.0), ("/other", 2.0), (&cut_short, 72.0)]
    {
        let key = new_key();
        lose(proxy.post(&key).path(path));
        assert_eq!(hours_kept(&key, &["--status", "200"]), hours, "{path}");
    }
    lose_calls(&engine, Policy::new(), ["plain", "chosen"]);
    lose_calls(&engine, Policy::new().ttl(HOUR * 720), ["set in code"]);
    assert_eq!(hours_kept("plain", &["--result", "1"]), 2.0);
    assert_eq!(hours_kept("chosen", &["--result", "1", "--ttl", "1 day"]), 24.0);
    assert_eq!(hours_kept("set in code", &["--result", "1"]), 720.0);
}
