//! `scope.jwt`.

use std::sync::{Arc, Mutex};

use jsonwebtoken::jwk::Jwk;
use jsonwebtoken::{Algorithm, EncodingKey, Header, get_current_timestamp};
use onceward_servers::{free_port, wait_until};
use serde_json::{Value, json};

use crate::support::{Proxy, Reply, Script, Upstream, World};

struct Key(&'static str, EncodingKey);

impl Key {
    fn new(id: &'static str) -> Self {
        Self(
            id,
            EncodingKey::from_ec_der(
                &rcgen::KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256).unwrap().serialize_der(),
            ),
        )
    }

    fn public(&self) -> Value {
        let mut jwk = Jwk::from_encoding_key(&self.1, Algorithm::ES256).unwrap();
        jwk.common.key_id = Some(self.0.into());
        json!(jwk)
    }

    /// A valid token of Ann's, but for `changes`. A null takes a claim out.
    fn sign(&self, changes: Value) -> String {
        self.sign_as(Algorithm::ES256, changes)
    }

    fn sign_as(&self, algorithm: Algorithm, changes: Value) -> String {
        let mut claims =
            json!({ "iss": "issuer", "aud": ["api"], "sub": "ann", "exp": get_current_timestamp() + 600 });
        let members = claims.as_object_mut().unwrap();
        members.extend(changes.as_object().unwrap().clone());
        members.retain(|_, value| !value.is_null());
        let header = Header { kid: Some(self.0.into()), ..Header::new(algorithm) };
        jsonwebtoken::encode(&header, &claims, &self.1).unwrap()
    }
}

/// Serves these keys, or fails while there are none.
fn issuer(keys: Vec<Value>) -> (Upstream, Arc<Mutex<Vec<Value>>>) {
    let keys = Arc::new(Mutex::new(keys));
    let served = keys.clone();
    let server = Upstream::answering(move |_| match &served.lock().unwrap()[..] {
        [] => Script::new().status(500),
        keys => Script::new().status(200).body(json!({ "keys": keys }).to_string()),
    });
    (server, keys)
}

fn proxy_trusting(world: &World, url: &str, more: &str) -> Proxy {
    world.proxy(&format!(
        "scope.jwt = {{ jwks_url = '{url}/keys', issuer = 'issuer', audience = 'api'{more} }}"
    ))
}

fn send(proxy: &Proxy, token: &str) -> Reply {
    proxy.post("k").header("authorization", &format!("Bearer {token}")).send()
}

#[test]
fn a_refreshed_token_replays_and_the_keys_are_fetched_once() {
    let (world, key) = (World::new(), Key::new("1"));
    let (issuer, _) = issuer(vec![json!({ "kty": "new kind" }), json!(7), key.public()]);
    let proxy = proxy_trusting(&world, &issuer.url(), "");
    let first = send(&proxy, &key.sign(json!({}))).fresh(201);
    send(&proxy, &key.sign(json!({ "jti": "refreshed" }))).replay_of(&first);
    send(&proxy, &key.sign(json!({ "sub": "bob" }))).fresh(201);
    assert_eq!((issuer.runs(), issuer.last().header("authorization")), (1, None));
}

#[test]
fn a_bad_token_neither_runs_nor_replays() {
    let (world, key, now) = (World::new(), Key::new("1"), get_current_timestamp());
    let shared = Key("shared", EncodingKey::from_secret(b"secret").unwrap());
    let (issuer, _) = issuer(vec![key.public(), json!({ "kty": "oct", "kid": "shared", "k": "c2VjcmV0" })]);
    let proxy = proxy_trusting(&world, &issuer.url(), "");
    let good = key.sign(json!({}));
    send(&proxy, &good).fresh(201);
    let changes = [
        json!({ "exp": now - 2 }),
        json!({ "exp": null }),
        json!({ "nbf": now + 600 }),
        json!({ "iss": "other" }),
        json!({ "iss": null }),
        json!({ "aud": "other" }),
        json!({ "aud": null }),
        json!({ "sub": null }),
        json!({ "sub": " " }),
        json!({ "sub": 1.5 }),
    ];
    let unsigned = format!("eyJhbGciOiJub25lIn0.{}.", good.split('.').nth(1).unwrap());
    let public_as_secret = Key("1", EncodingKey::from_secret(key.public().to_string().as_bytes()).unwrap());
    let others = [&shared, &public_as_secret].map(|key| key.sign_as(Algorithm::HS256, json!({})));
    let tokens = changes.map(|changes| key.sign(changes)).into_iter().chain(others);
    for token in tokens.chain([Key::new("1").sign(json!({})), unsigned, "nonsense".into()]) {
        assert!(send(&proxy, &token).problem(401, "token_invalid").header("www-authenticate").is_some());
    }
    proxy.post("k").send().problem(401, "token_invalid");
    let two = proxy.post("k").header("authorization", &format!("Bearer {good}"));
    two.another_header("authorization", "Bearer other").send().problem(401, "token_invalid");
    assert_eq!(world.upstream.runs(), 1);
}

#[test]
fn several_claims_name_the_caller_together() {
    let (world, key) = (World::new(), Key::new("1"));
    let (issuer, _) = issuer(vec![key.public()]);
    let proxy = proxy_trusting(&world, &issuer.url(), ", claim = ['https://shop.example/org', 'sub']");
    let in_org = |org: Value| send(&proxy, &key.sign(json!({ "https://shop.example/org": org })));
    let first = in_org(json!(1)).fresh(201);
    in_org(json!(2)).fresh(201);
    in_org(json!(1)).replay_of(&first);
    in_org(json!(null)).problem(401, "token_invalid");
}

#[test]
fn keys_rotate_with_no_restart() {
    let (world, old, new) = (World::new(), Key::new("1"), Key::new("2"));
    let (issuer, keys) = issuer(vec![old.public()]);
    let proxy = proxy_trusting(&world, &issuer.url(), "");
    let first = send(&proxy, &old.sign(json!({}))).fresh(201);
    *keys.lock().unwrap() = vec![new.public()];
    send(&proxy, &new.sign(json!({}))).replay_of(&first);

    let (withdrawn, began) = (old.sign(json!({})), std::time::Instant::now());
    for _ in 0..50 {
        send(&proxy, &withdrawn).problem(401, "token_invalid");
    }
    assert!(issuer.runs() as u64 <= 3 + began.elapsed().as_secs(), "unknown keys cause one fetch a second");
}

#[test]
fn an_unreachable_issuer_runs_nothing_that_needs_it() {
    let (world, key) = (World::new(), Key::new("1"));
    let token = key.sign(json!({}));
    let absent = proxy_trusting(&world, &format!("http://127.0.0.1:{}", free_port()), "");
    send(&absent, &token).problem(503, "auth_unavailable");

    let (issuer, keys) = issuer(Vec::new());
    let proxy = proxy_trusting(&world, &issuer.url(), "");
    send(&proxy, &token).problem(503, "auth_unavailable");
    keys.lock().unwrap().push(key.public());
    wait_until("the keys are fetched", || send(&proxy, &token).status == 201);
    keys.lock().unwrap().clear();
    send(&proxy, &Key::new("2").sign(json!({}))).problem(503, "auth_unavailable");
    assert!(send(&proxy, &token).is_replay());
    assert_eq!(world.upstream.runs(), 1);
}
