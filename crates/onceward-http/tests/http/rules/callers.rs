//! Credentials bind a record to its caller, and a scope gives each caller a key space.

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

async fn credential_headers_are_found_by_name(framework: Framework) {
    let server = Server::plain(framework).await;
    let credentials = "x-auth x-api-key apikey x-token x-secret x-session subscription-key x-client-cert x-tenant stripe-account x-user-id";
    for name in credentials.split(' ') {
        assert_eq!(retry_fate(&server, &[(name, "a")], &[(name, "b")]).await, "caller_mismatch", "{name}");
    }
    for name in
        ["user-agent", "x-stripe-client-user-agent", "x-csrf-token", "x-xsrf-token", "traceparent", "accept"]
    {
        assert_eq!(retry_fate(&server, &[(name, "a")], &[(name, "b")]).await, "replayed", "{name}");
    }
}

async fn credential_cookies_are_found_by_name_or_else_all_count(framework: Framework) {
    let server = Server::plain(framework).await;
    let fate = async |first: &str, retry: &str| {
        retry_fate(&server, &[("cookie", first)], &[("cookie", retry)]).await
    };
    for name in [
        "PHPSESSID",
        "sid",
        "_auth",
        "token",
        "JWT",
        "user",
        "login",
        ".AspNet.Identity",
        "other",
        "__Host-x",
    ] {
        assert_eq!(fate(&format!("{name}=a"), &format!("{name}=b")).await, "caller_mismatch", "{name}");
    }
    for (first, retry) in
        [("sid=a; theme=x", "theme=y;sid=a"), ("x=a; _ga=1", "x=a; _ga=2"), ("csrftoken=a", "csrftoken=b")]
    {
        assert_eq!(fate(first, retry).await, "replayed", "{first}");
    }
    let [first, retry] = ["x=1", "x=2"].map(|cookie| [("authorization", "a"), ("cookie", cookie)]);
    assert_eq!(retry_fate(&server, &first, &retry).await, "replayed");
    assert_eq!(
        retry_fate(&server, &[("cookie", "a=1; b=2")], &[("cookie", "b=2"), ("cookie", "a=1")]).await,
        "replayed"
    );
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
        layer.policy(policy).auth_client(|_, head| {
            std::future::ready(match head.headers["authorization"].as_bytes() {
                b"revoked" => {
                    Caller::Refused(http::Response::builder().status(401).body(Bytes::new()).unwrap())
                }
                b"slow" => Caller::Unknown(Problem::new(Code::AuthUnavailable, "no answer")),
                _ => Caller::Named("ada".into()),
            })
        })
    })
    .await;
    let with = |token| post("k").with("authorization", token);
    assert_eq!(server.fates([with("old"), with("new")]).await, ["ran", "replayed"]);
    assert_eq!(server.send(with("revoked")).await.status, 401);
    assert_eq!(server.send(with("slow")).await.problem(), "503 auth_unavailable true");
}

on_both!(
    other_credentials_get_neither_a_replay_nor_a_run,
    credential_headers_are_found_by_name,
    credential_cookies_are_found_by_name_or_else_all_count,
    named_credentials_replace_the_rule,
    each_scope_has_its_own_keys_and_may_change_credentials,
    a_scope_header_that_names_two_callers_is_refused,
    an_auth_client_names_or_refuses_the_caller,
);
