//! Headers and cookies bind a record to its caller, and a scope gives each caller a key space.

use bytes::Bytes;
use onceward::Policy;
use onceward::policy::Credentials;
use onceward_http::{Caller, Code, Problem};

use crate::support::{Framework, Server, User, on_both, post};

type Headers<'a> = &'a [(&'static str, &'a str)];

async fn retry_fate(server: &Server, first: Headers<'_>, retry: Headers<'_>) -> String {
    let key = format!("k{}", server.runs());
    assert_eq!(server.send(post(&key).with_all(first)).await.fate(), "ran");
    server.send(post(&key).with_all(retry)).await.fate()
}

async fn other_credentials_get_neither_a_replay_nor_a_run(framework: Framework) {
    let server = Server::plain(framework).await;
    server.send(post("k").with("authorization", "Bearer a")).await;
    for other in
        [post("k"), post("k").with("authorization", "Bearer b").json("[\"the caller is judged first\"]")]
    {
        let refusal = server.send(other).await;
        assert_eq!(refusal.problem(), "422 caller_mismatch false");
        assert!(refusal.json()["detail"].as_str().unwrap().contains("may have run"));
    }
    assert_eq!(retry_fate(&server, &[], &[("authorization", "a")]).await, "caller_mismatch");
}

/// The names are model-labelled, from what SDKs, proxies and browsers send.
async fn real_names_count_or_are_ignored(framework: Framework) {
    let server = Server::plain(framework).await;
    for line in include_str!("names.txt").lines().filter(|line| !line.starts_with('#')) {
        let [counts, kind, name] = line.split(' ').collect::<Vec<_>>()[..] else { panic!("{line}") };
        let with = |value: &str| {
            let mut call = post(line);
            let (name, value) = if kind == "cookie" {
                ("cookie", format!("x=1; {name}={value}"))
            } else {
                (name, value.into())
            };
            call.0.headers_mut().insert(name.parse::<http::HeaderName>().unwrap(), value.parse().unwrap());
            call
        };
        let fates = server.fates([with("a"), with("b"), with("a")]).await;
        assert_eq!([&fates[0], &fates[2]], ["ran", "replayed"], "{line}");
        assert!(
            fates[1].ends_with(if counts == "counts" { "_mismatch" } else { "replayed" }),
            "{line}: {fates:?}"
        );
    }
}

async fn every_cookie_counts_in_any_order_unless_it_is_ignored(framework: Framework) {
    let server = Server::plain(framework).await;
    for (first, retry, fate) in [
        ("sidebar_state=1; me=a", "sidebar_state=1; me=b", "caller_mismatch"),
        ("_myapp_session=a", "_myapp_session=b", "caller_mismatch"),
        ("me=a", "Me=a", "caller_mismatch"),
        ("me=a; me=b", "me=b; me=a", "caller_mismatch"),
        ("nameless", "other", "caller_mismatch"),
        ("_ga=1, me=a", "_ga=1, me=b", "caller_mismatch"),
        ("a=1; b=2", " b = 2;a=1; ", "replayed"),
        ("a=1", "__stripe_sid=2; a=1; _ga_X1=3", "replayed"),
    ] {
        assert_eq!(retry_fate(&server, &[("cookie", first)], &[("cookie", retry)]).await, fate, "{first}");
    }
    assert_eq!(
        retry_fate(&server, &[("cookie", "a=1; b=2")], &[("cookie", "b=2"), ("cookie", "a=1")]).await,
        "replayed"
    );
}

async fn a_client_certificate_counts_by_its_identity(framework: Framework) {
    let server = Server::plain(framework).await;
    for (first, retry, fate) in [
        (r#"By=x;Hash=1;Subject="";URI=spiffe://a"#, r#"By=y;Hash=2;Subject="";URI=spiffe://a"#, "replayed"),
        ("Hash=1;URI=spiffe://a", "Hash=1;URI=spiffe://b", "caller_mismatch"),
        (r#"Hash=1;Subject="O=x,CN=a;1""#, r#"Hash=1;Subject="O=x,CN=a;2""#, "caller_mismatch"),
        (r#"Hash=1;Subject="""#, r#"Hash=2;Subject="""#, "caller_mismatch"),
        ("Hash=1,Hash=9;URI=gateway", "Hash=2,Hash=9;URI=gateway", "caller_mismatch"),
        ("MIIBa==", "MIIBb==", "caller_mismatch"),
    ] {
        let [first, retry] = [first, retry].map(|value| [("x-forwarded-client-cert", value)]);
        assert_eq!(retry_fate(&server, &first, &retry).await, fate, "{first:?}");
    }
}

async fn ignoring_a_header_lets_the_retry_of_an_earlier_request_through(framework: Framework) {
    let strict = Server::plain(framework).await;
    let call = |n: &str| post("k").with("x-zq", n).with("cookie", format!("visit_{n}=1")).with("x-who", "a");
    assert_eq!(strict.fates([call("1"), call("2")]).await, ["ran", "caller_mismatch"]);
    let lenient = strict.beside_with(Policy::new().ignore_headers(["X-Zq"]).ignore_cookies(["visit_*"]));
    assert_eq!(
        lenient.fates([call("2"), call("2").with("x-who", "b")]).await,
        ["replayed", "caller_mismatch"]
    );
}

async fn names_past_the_bound_still_count(framework: Framework) {
    let server = Server::plain(framework).await;
    let cookies = |last: &str| String::from_iter((0..200).map(|n| format!("c{n:03}=1; "))) + "z=" + last;
    let long = |value: &str| format!("{}={value}", "n".repeat(500));
    for cookie in [&cookies as &dyn Fn(&str) -> String, &long] {
        for (retry, fate) in [("a", "replayed"), ("b", "caller_mismatch")] {
            assert_eq!(
                retry_fate(&server, &[("cookie", &cookie("a"))], &[("cookie", &cookie(retry))]).await,
                fate
            );
        }
    }
    let heads = server
        .faults
        .log()
        .into_iter()
        .flat_map(|batch| batch.ops)
        .filter_map(|op| op.action.write().cloned());
    assert!(heads.map(|write| write.head.len()).max().unwrap() < 2000);
}

async fn what_changes_a_request_counts_whoever_names_the_caller(framework: Framework) {
    let credentials = Credentials { headers: vec!["X-Name".into()], cookies: Vec::new() };
    for policy in
        [Policy::new(), Policy::new().scope_header("X-Name"), Policy::new().credentials(credentials)]
    {
        let server = Server::with(framework, policy.fingerprint_headers(["X-Org", "Accept"])).await;
        for name in
            "x-http-method-override if-match content-range prefer soapaction x-amz-target x-org accept"
                .split(' ')
        {
            let (with, without) = (|value| [("x-name", "u"), (name, value)], [("x-name", "u")]);
            assert_eq!(retry_fate(&server, &with("a"), &with("b")).await, "request_mismatch", "{name}");
            assert_eq!(retry_fate(&server, &with("a"), &without).await, "request_mismatch", "{name}");
            assert_eq!(retry_fate(&server, &without, &with("a")).await, "request_mismatch", "{name}");
        }
        let [first, retry] = ["a", "b"].map(|account| [("x-name", "u"), ("stripe-account", account)]);
        assert!(retry_fate(&server, &first, &retry).await.ends_with("_mismatch"));
    }
}

async fn the_hosts_name_counts_under_a_scope_too(framework: Framework) {
    let server = Server::with(framework, Policy::new().scope_header("X-Name")).await;
    let at = |key, host| post(key).with("x-name", "u").at_host(host);
    let calls = [at("k", "a.test"), at("k", "A.Test.:8443"), at("k", "b.test"), at("k", "127.0.0.1")];
    assert_eq!(server.fates(calls).await, ["ran", "replayed", "request_mismatch", "request_mismatch"]);
    let calls = [at("ip", "10.0.0.1:80"), at("ip", "[::1]:81"), at("ip", "LocalHost")];
    assert_eq!(server.fates(calls).await, ["ran", "replayed", "replayed"]);
    for (name, first, same, other) in [
        ("x-forwarded-host", "a.test", "A.test:443", "b.test"),
        ("forwarded", "for=1.1.1.1;host=a.test", r#"host="a.test:443";for=2.2.2.2"#, "host=b.test"),
    ] {
        let calls = [first, same, other].map(|value| at(name, "inner").with(name, value));
        assert_eq!(server.fates(calls).await, ["ran", "replayed", "request_mismatch"]);
    }
    assert_eq!(server.send(at("two", "a.test").with("host", "b.test")).await.status, 400);
}

#[tokio::test]
async fn the_authority_of_http2_is_the_host() {
    let server = Server::plain(Framework::Axum).await;
    let over_http2 = |host: &str| {
        let mut call = post("k").over_http2().to(&format!("http://{host}/pay"));
        call.0.headers_mut().remove("host");
        call
    };
    let calls = [over_http2("a.test"), over_http2("b.test"), post("k").at_host("a.test")];
    assert_eq!(server.fates(calls).await, ["ran", "request_mismatch", "replayed"]);
}

async fn named_credentials_replace_the_rule(framework: Framework) {
    let names = Credentials { headers: vec!["X-Who".into()], cookies: vec!["Me".into()] };
    let server = Server::with(framework, Policy::new().credentials(names)).await;
    for (name, first, retry, fate) in [
        ("x-who", "a", "b", "caller_mismatch"),
        ("cookie", "me=a", "me=b", "caller_mismatch"),
        ("authorization", "a", "b", "replayed"),
        ("cookie", "sid=a", "sid=b", "replayed"),
    ] {
        assert_eq!(retry_fate(&server, &[(name, first)], &[(name, retry)]).await, fate);
    }
}

async fn naming_the_cookie_header_names_every_cookie(framework: Framework) {
    let credentials =
        Policy::new().credentials(Credentials { headers: vec!["Cookie".into()], cookies: Vec::new() });
    let scoped = Policy::new().scope_header("X-Name").fingerprint_headers(["Cookie"]);
    for (policy, fate) in [(credentials, "caller_mismatch"), (scoped, "request_mismatch")] {
        let [first, retry] = ["me=a", "me=b"].map(|cookie| [("x-name", "u"), ("cookie", cookie)]);
        assert_eq!(retry_fate(&Server::with(framework, policy).await, &first, &retry).await, fate);
    }
}

async fn each_scope_has_its_own_keys_and_may_change_credentials(framework: Framework) {
    let by_header = Server::with(framework, Policy::new().scope_header("X-Name")).await;
    let by_user =
        Server::start(framework, |layer| layer.scope(|head| Some(head.extensions.get::<User>()?.0.clone())))
            .await;
    for server in [by_header, by_user] {
        let call = |name, key| post(key).with("x-name", name);
        let calls = [
            call("a:b", "c"),
            call("a", "b:c"),
            call("z", "c"),
            call("a:b", "c").with("authorization", "new"),
        ];
        assert_eq!(server.fates(calls).await, ["ran", "ran", "ran", "replayed"]);
        assert_eq!(server.fates([post("c"), call("", "c")]).await, ["scope_missing"; 2]);
    }
}

async fn a_scope_header_that_names_two_callers_is_refused(framework: Framework) {
    let server = Server::with(framework, Policy::new().scope_header("X-Name")).await;
    assert_eq!(server.send(post("k").with("x-name", "a").with("x-name", "b")).await.fate(), "scope_missing");
}

async fn an_auth_client_names_or_refuses_the_caller(framework: Framework) {
    let policy = serde_json::from_str(r#"{"scope": {"auth_url": "http://127.0.0.1/me"}}"#).unwrap();
    let server = Server::start(framework, |layer| {
        let name_caller = |_: &_, head: &http::request::Parts| {
            std::future::ready(match head.headers["authorization"].as_bytes() {
                b"revoked" => {
                    Caller::Refused(http::Response::builder().status(401).body(Bytes::new()).unwrap())
                }
                b"slow" => Caller::Unknown(Problem::new(Code::AuthUnavailable, "no answer")),
                _ => Caller::Named("ada".into()),
            })
        };
        onceward_http::proxy::configure(layer.policy(policy), name_caller, |_, _| std::future::pending())
    })
    .await;
    let with = |token| post("k").with("authorization", token);
    assert_eq!(server.fates([with("old"), with("new")]).await, ["ran", "replayed"]);
    assert_eq!(server.send(with("revoked")).await.status, 401);
    assert_eq!(server.send(with("slow")).await.problem(), "503 auth_unavailable true");
}

on_both!(
    other_credentials_get_neither_a_replay_nor_a_run,
    real_names_count_or_are_ignored,
    every_cookie_counts_in_any_order_unless_it_is_ignored,
    a_client_certificate_counts_by_its_identity,
    ignoring_a_header_lets_the_retry_of_an_earlier_request_through,
    names_past_the_bound_still_count,
    what_changes_a_request_counts_whoever_names_the_caller,
    the_hosts_name_counts_under_a_scope_too,
    named_credentials_replace_the_rule,
    naming_the_cookie_header_names_every_cookie,
    each_scope_has_its_own_keys_and_may_change_credentials,
    a_scope_header_that_names_two_callers_is_refused,
    an_auth_client_names_or_refuses_the_caller,
);
