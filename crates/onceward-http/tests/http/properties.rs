//! Generated input for all that the layer parses itself. No socket is between, so that any bytes reach it.

use std::convert::Infallible;
use std::time::Duration;

use bytes::Bytes;
use http::Response;
use http_body_util::{BodyExt, Full, StreamBody};
use onceward::raw::Stored;
use onceward::store::MemoryStore;
use onceward::{Engine, Policy};
use onceward_http::{Attempt, IdempotencyLayer, Problem, RequestBody, stored_response};
use proptest::collection::vec;
use proptest::prelude::*;
use prost::Message;
use tower::{Layer, ServiceExt, service_fn};

use crate::grpc::framed;
use crate::grpc::server::{DESCRIPTORS, labelled};
use crate::support::{Call, keyless, post};

const REFUSALS: [&str; 3] = ["key_missing", "key_invalid", "body_invalid"];

struct Bench {
    runtime: tokio::runtime::Runtime,
    engine: Engine,
    layer: IdempotencyLayer,
}

impl Bench {
    fn new(policy: Policy) -> Self {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_time().build().unwrap();
        let engine = Engine::builder(MemoryStore::new())
            .defaults(Policy::new().ignore_headers(["do-status"]))
            .build()
            .unwrap();
        let layer = IdempotencyLayer::builder(&engine).policy(policy).build().unwrap();
        Self { runtime, engine, layer }
    }

    fn described(policy: Policy) -> Self {
        let bench = Self::new(Policy::new());
        let layer = IdempotencyLayer::builder(&bench.engine).policy(policy).descriptors(&*DESCRIPTORS);
        Self { layer: layer.build().unwrap(), ..bench }
    }

    /// Sends the body in chunks of that size. The handler answers with the key, and is gRPC's OK too.
    fn send(&self, call: Call, chunk: usize) -> Response<Bytes> {
        let handler = service_fn(async |request: http::Request<RequestBody<_>>| {
            let key = request.extensions().get::<Attempt>().map(|attempt| attempt.key().to_owned());
            let status = request.headers().get("do-status").map_or("200", |status| status.to_str().unwrap());
            let response = Response::builder().status(status).header("grpc-status", "0");
            Ok::<_, Infallible>(response.body(Full::<Bytes>::from(key.unwrap_or_default())).unwrap())
        });
        let request = call.0.map(|body| {
            let frames = body
                .chunks(chunk)
                .map(|chunk| Ok::<_, Infallible>(http_body::Frame::data(body.slice_ref(chunk))));
            StreamBody::new(futures_util::stream::iter(Vec::from_iter(frames)))
        });
        self.runtime.block_on(async {
            let (head, body) = self.layer.layer(handler).oneshot(request).await.unwrap().into_parts();
            Response::from_parts(head, body.collect().await.unwrap().to_bytes())
        })
    }

    fn fate(&self, call: Call, chunk: usize) -> &'static str {
        let response = self.send(call, chunk);
        match response.extensions().get::<Problem>() {
            Some(problem) => problem.code().name(),
            None if response.headers().contains_key("idempotent-replayed") => "replayed",
            None => "ran",
        }
    }

    fn plant(&self, stored: Stored) -> Response<Bytes> {
        self.send(post("k").with("do-status", "504"), 9);
        self.runtime.block_on(async {
            let info = self.engine.admin().find("k").await.unwrap().remove(0);
            self.engine.admin().resolve(&info, &stored, Duration::from_secs(600)).await.unwrap();
        });
        self.send(post("k"), 9)
    }
}

/// The seed with some bytes changed, and perhaps cut short.
fn damaged(seed: Vec<u8>) -> impl Strategy<Value = Vec<u8>> {
    let length = seed.len();
    (vec((0..length, any::<u8>()), 0..4), 0..length * 3).prop_map(move |(changes, end)| {
        let mut bytes = seed.clone();
        changes.into_iter().for_each(|(at, byte)| bytes[at] = byte);
        bytes.truncate(end);
        bytes
    })
}

type Fields = Vec<(Vec<u8>, Vec<u8>)>;

fn fields() -> impl Strategy<Value = Fields> {
    let text = || vec(proptest::sample::select(&b"a &=+%\xff"[..]), 0..2);
    vec((text(), text()), 0..3)
}

fn form(fields: &Fields, spell: fn(u8) -> String) -> Call {
    let spell = |text: &[u8]| String::from_iter(text.iter().copied().map(spell));
    post("k").form(
        Vec::from_iter(fields.iter().map(|(name, value)| format!("{}={}", spell(name), spell(value))))
            .join("&"),
    )
}

fn multipart_seed() -> Vec<u8> {
    keyless().multipart("b", &[("name=\"id\"", "k"), ("name=\"f\"; filename=\"x\"", "hi")]).0.body().to_vec()
}

fn stored_seed() -> Vec<u8> {
    let response = Response::builder().header("content-type", "application/grpc").body(Bytes::from("hi"));
    stored_response(&response.unwrap()).bytes().to_vec()
}

proptest! {
    #![proptest_config(ProptestConfig { failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn any_printable_key_survives_quoting(key in "[ -~]{1,255}") {
        let quoted = format!("\"{}\"", key.replace('\\', "\\\\").replace('"', "\\\""));
        prop_assert_eq!(Bench::new(Policy::new()).send(post(&quoted), 9).into_body(), key);
    }

    #[test]
    fn any_key_header_is_guarded_or_invalid(line in "[\"\\\\a é\t]{0,6}") {
        let bench = Bench::new(Policy::new().key_required(false));
        let fates = [1, 2].map(|chunk| bench.fate(post(&line), chunk));
        prop_assert!(matches!(fates, ["ran", "replayed"] | ["key_invalid", "key_invalid"]), "{fates:?}");
    }

    #[test]
    fn forms_are_the_same_exactly_if_their_sorted_fields_are(mut first in fields(), mut other in fields()) {
        let bench = Bench::new(Policy::new());
        let sparing = |byte| match byte { b'a' => "a".into(), b' ' => "+".into(), _ => format!("%{byte:02x}") };
        bench.send(form(&first, |byte| format!("%{byte:02X}")), 3);
        let fate = bench.fate(form(&other, sparing), 5);
        for fields in [&mut first, &mut other] {
            fields.sort_by_key(|(name, _)| name.clone());
        }
        prop_assert_eq!(fate, if first == other { "replayed" } else { "request_mismatch" });
        prop_assert_eq!(bench.fate(form(&first, sparing), 1), "replayed");
    }

    #[test]
    fn a_multipart_body_is_its_parts_whatever_the_boundary(content in "[-\r\na]{0,12}", boundary in "[b-z]{1,40}") {
        let bench = Bench::new(Policy::new());
        let call = |boundary, content| post("k").multipart(boundary, &[("name=\"f\"", content)]);
        let longer = format!("{content}\n");
        let fates = [call("0", &content), call(&boundary, &content), call("0", &longer)].map(|call| bench.fate(call, 7));
        prop_assert_eq!(fates, ["ran", "replayed", "request_mismatch"]);
    }

    #[test]
    fn a_damaged_body_is_guarded_or_refused_however_it_is_split(
        (media, body) in prop_oneof![
            (Just("application/json"), damaged(br#"{"a": [1.5e3, {"b": "\u00e9"}], "id": "k"}"#.into())),
            (Just("application/x-www-form-urlencoded"), damaged(b"a=%41+b&id=k&c".into())),
            (Just("multipart/form-data; boundary=b"), damaged(multipart_seed())),
        ],
        chunk in 1..20_usize,
    ) {
        for policy in [Policy::new(), Policy::new().key_field("id")] {
            let bench = Bench::new(policy);
            let fates = [chunk, 999].map(|chunk| bench.fate(post("k").typed(media, &body), chunk));
            prop_assert!(fates == ["ran", "replayed"] || fates[0] == fates[1] && REFUSALS.contains(&fates[0]), "{fates:?}");
        }
    }

    #[test]
    fn a_damaged_grpc_frame_is_guarded_or_refused_however_it_is_split(
        body in damaged(framed(&[&b"\x0a\x01k"[..], &labelled(&["a", "b"]).encode_to_vec()].concat())),
        chunk in 1..9_usize,
    ) {
        for policy in [Policy::new(), Policy::new().key_field("request_id")] {
            let bench = Bench::described(policy);
            let call = post("k").to("/shop.Shop/Buy").typed("application/grpc", &body).with("grpc-encoding", "gzip");
            let fates = [chunk, 999].map(|chunk| bench.fate(call.clone(), chunk));
            let is_refused = fates[0] == fates[1] && REFUSALS.contains(&fates[0]);
            let is_guarded = fates[0] == "ran" && fates[1] == "replayed";
            prop_assert!(is_guarded || is_refused, "{fates:?}");
        }
    }

    #[test]
    fn a_stored_response_is_replayed_as_it_was(
        status in 200..600_u16,
        headers in vec(("x-[ab]", "[ -~é]{0,200}"), 0..20),
        body in vec(any::<u8>(), 0..200),
    ) {
        let response = headers.iter().fold(Response::builder(), |response, (name, value)| response.header(name, value.as_bytes()));
        let response = response.status(status).body(Bytes::from(body)).unwrap();
        let mut replay = Bench::new(Policy::new()).plant(stored_response(&response));
        replay.headers_mut().remove("idempotent-replayed").unwrap();
        prop_assert_eq!((replay.status(), replay.headers(), replay.body()), (response.status(), response.headers(), response.body()));
    }

    #[test]
    fn a_damaged_stored_response_is_replayed_or_unreadable(stored in damaged(stored_seed())) {
        let retry = Bench::new(Policy::new()).plant(Stored::Value(stored.into()));
        let code = retry.extensions().get::<Problem>().map(|problem| problem.code().name());
        prop_assert!(retry.headers().contains_key("idempotent-replayed") || code == Some("record_unreadable"));
    }
}

/// Reads the list as `onceward check` prints it, apart from the layer's own matcher.
fn is_ignored(name: &str) -> bool {
    let (name, [(_, patterns), ..]) = (name.replace('_', "-"), onceward_http::built_in_names());
    let fits = |pattern: &str| match (pattern.strip_prefix('*'), pattern.strip_suffix('*')) {
        (Some(suffix), _) => name.ends_with(suffix),
        (_, Some(prefix)) => name.starts_with(prefix),
        _ => name == pattern,
    };
    patterns.iter().any(|pattern| fits(pattern))
        && !patterns.iter().filter_map(|line| line.strip_prefix('!')).any(fits)
}

/// Any name, or one that is close to a listed one.
fn header_name() -> impl Strategy<Value = String> {
    let listed = onceward_http::built_in_names().into_iter().flat_map(|(_, patterns)| patterns);
    let near = ("[a-z_-]{0,2}", proptest::sample::select(Vec::from_iter(listed)), "[a-z_-]{0,2}");
    let near =
        near.prop_map(|(before, name, after)| [&before, name.trim_matches(['!', '*']), &after].concat());
    prop_oneof!["[a-z0-9_.-]{1,100}", near]
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(1000))]

    #[test]
    fn requests_that_differ_in_one_header_outside_the_ignore_list_never_share_an_answer(
        shared in vec((header_name(), "[a-z]{1,4}"), 0..80),
        name in header_name().prop_filter("it is ignored", |name| !is_ignored(name) && name != "forwarded"),
        values in (proptest::option::of("[a-z]{1,4}"), proptest::option::of("[a-z]{1,4}")),
    ) {
        prop_assume!(values.0 != values.1);
        let call = |value: &Option<String>| {
            let mut call = post("k");
            let others = shared.iter().filter(|(other, _)| !other.contains("idempotency") && !other.ends_with("host") && *other != "content-length");
            let headers = call.0.headers_mut();
            headers.extend(others.map(|(name, value)| (name.parse::<http::HeaderName>().unwrap(), value.parse().unwrap())));
            headers.remove(&name);
            headers.extend(value.iter().map(|value| (name.parse::<http::HeaderName>().unwrap(), value.parse().unwrap())));
            call
        };
        let bench = Bench::new(Policy::new());
        let fates = [&values.0, &values.1, &values.0].map(|value| bench.fate(call(value), 9));
        prop_assert!(matches!(fates, ["ran", "caller_mismatch" | "request_mismatch", "replayed"]), "{fates:?}");
    }
}
