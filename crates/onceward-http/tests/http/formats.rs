//! Storage formats. Records outlive a deployment, so a change that fails these tests needs a new version.

use std::time::Duration;

use bytes::Bytes;
use onceward::Policy;
use onceward::fingerprint::Hasher;
use onceward::store::{Action, Op, Reply, Store, Write};
use onceward_http::stored_response;
use prost::Message;

use crate::grpc::framed;
use crate::grpc::server::{DESCRIPTORS, Order, labelled};
use crate::rules::compression::gzip;
use crate::support::{Framework, Server, TIMEOUT, keyless, on_both, post};

async fn fingerprints_are_pinned(framework: Framework) {
    let server = Server::start(framework, |layer| layer.descriptors(&*DESCRIPTORS)).await;
    let file = ("name=\"f\"; filename=\"a.txt\"\r\nContent-Type: text/plain", "hi");
    let mut order =
        Order { cents: 0, trace: "t".into(), token: vec![0xab], ..labelled(&["a"]) }.encode_to_vec();
    // Field 99 is not described.
    order.extend([0x98, 0x06, 0x01]);
    for (call, pinned) in [
        (keyless().json(""), "01a2a5509a43cfdd37a535f341c327567c918cac03daebccc4edb575e451c48ff8"),
        (
            keyless().json("").to("/pay?b=x+y&a=%FF"),
            "019e3e1fa7841fd0a2e935e6d417208172ec67b76e2663b6de8f65ff8dd717918b",
        ),
        (
            keyless().json(r#"{"b": "x", "a": true}"#),
            "01b3a5b5224179fee7128c3405081d996de6c0f3e82e87ec9259f28d515364f615",
        ),
        (keyless().form("b=2&a=1"), "019b8c036ce054b3aa20d0503e3bd4c6d9c8305994908cbec4be61d41a4b77b621"),
        (
            keyless().multipart("b", &[file]),
            "0128d62e2afa10250672ab72796318359e92ca55c86efd2625c4371eb258727607",
        ),
        (
            keyless().typed("text/plain", "hi"),
            "016a8a07ee6da80d54ec4895ab9e4802dccb656d54e219453332521b2ceb22d319",
        ),
        (
            keyless().to("/shop.Shop/Buy").typed("application/grpc", framed(&order)),
            "015732d217bc3b56896915f3cdccc3405b9d168222fa6127c1abe97fd9c9a7a6c8",
        ),
    ] {
        server.send(call.with("idempotency-key", pinned)).await;
        let ops = server.faults.log().into_iter().flat_map(|batch| batch.ops);
        let claim = ops.rev().find(|op| matches!(op.action, Action::Claim(_))).unwrap();
        assert!(hex::encode(&claim.action.write().unwrap().head).contains(pinned), "{pinned}");
    }
}

/// Version 1, status 201, one header, no trailers, the body.
const STORED: &[u8] = b"\x01\xc9\x01\x01\x08location\x02/p\x00hi";

/// Makes the record that format 1 had for this key, with [`STORED`] as its result.
async fn plant_in_format_1(server: &Server, key: &str, parts: &[(u8, &[u8])], credentials: &[u8]) {
    let digest = |parts: &[(u8, &[u8])]| {
        let mut hasher = Hasher::new();
        parts.iter().for_each(|(tag, part)| hasher.part(*tag, part));
        hasher.digest()
    };
    server.send(post(key)).await;
    let id = server.engine.admin().find(key).await.unwrap()[0].id;
    let Some(Reply::Found(record)) = server.store.apply_now(&Op { id, action: Action::Read }) else {
        panic!("no record")
    };
    let caller =
        if credentials.is_empty() { &[][..] } else { &digest(&[(b'c', &id.0), (b'c', credentials)])[..16] };
    let fingerprint = [&[1], &digest(parts)[..]].concat();
    let fields = [&fingerprint[..], caller, b"http", key.as_bytes(), b"POST /pay"];
    let head = [1, 1, 0, 0]
        .into_iter()
        .chain(fields.iter().flat_map(|field| [&[field.len() as u8], *field].concat()));
    let result = Some([&[1], STORED].concat().into());
    let write =
        Write { owner: record.owner, head: head.collect(), result, lease: Duration::ZERO, keep: TIMEOUT };
    server.store.apply_now(&Op { id, action: Action::TakeOver(record.version(), write) });
}

async fn a_record_in_format_1_replays_to_its_caller(framework: Framework) {
    let server = Server::plain(framework).await;
    let credentials = b"csid\n1\nhauthorization\nBearer a\nhx-tenant\nt\n";
    plant_in_format_1(&server, "k", &[(b'm', b"POST"), (b'p', b"/pay")], credentials).await;
    let call = |token| {
        post("k").json("").with_all(&[
            ("x-tenant", "t"),
            ("cookie", "theme=x; sid=1"),
            ("authorization", token),
        ])
    };
    let reply = server.send(call("Bearer a")).await;
    assert_eq!(
        (reply.status.as_u16(), reply.header("location"), &reply.body[..]),
        (201, Some("/p"), &b"hi"[..])
    );
    assert_eq!(server.send(call("Bearer b")).await.fate(), "caller_mismatch");
}

async fn a_record_in_format_1_counted_its_compression_and_its_whole_query(framework: Framework) {
    let server = Server::with(framework, Policy::new().fingerprint_exclude(["sig"])).await;
    let body = gzip(b"{}", 1);
    let parts: [(_, &[u8]); 5] =
        [(b'm', b"POST"), (b'p', b"/pay"), (b'q', b"sig"), (b'v', b"1"), (b'B', &body)];
    plant_in_format_1(&server, "k", &parts, b"").await;
    let calls = [body, gzip(b"[]", 1)]
        .map(|body| post("k").to("/pay?sig=1").json(body).with("content-encoding", "gzip"));
    assert_eq!(server.fates(calls).await, ["replayed", "request_mismatch"]);
}

/// The expected value was computed apart from this crate.
async fn bindings_are_pinned(framework: Framework) {
    let server = Server::plain(framework).await;
    let headers =
        [("x-who", "w"), ("cookie", "_ga=2; sid=1"), ("authorization", "Bearer a"), ("accept", "*/*")];
    server.send(post("k").to("/pay?a=1").at_host("A.test:80").with_all(&headers)).await;
    let id = server.engine.admin().find("k").await.unwrap()[0].id;
    let Some(Reply::Found(record)) = server.store.apply_now(&Op { id, action: Action::Read }) else {
        panic!("no record")
    };
    let binding = "0198d4617af44ff1a48523edee9a170dce00040032b88515bdb57908190a01f7db40f1c1e6a38c56ee02\
                   05782d77686fb7c220b20b032ab30cce0303736964905d913e58a8b615283e";
    assert!(hex::encode(&record.head).ends_with(binding), "{}", hex::encode(&record.head));
}

#[tokio::test]
async fn the_note_of_key_spaces_is_pinned() {
    let server =
        Server::with(Framework::Axum, Policy::new().scope_header("X-Name").operation("billing")).await;
    server.send(post("k").with("x-name", "a")).await;
    let mut note = String::new();
    let read = |stored: Option<&[u8]>, _| {
        note = String::from_utf8(stored?.into()).unwrap();
        None
    };
    server.engine.update_note("key spaces POST /pay", read).await.unwrap();
    let table =
        r#"[{"table":{"default":{"operation":"billing","scope":{"header":"x-name"}},"routes":[]},"until":"#;
    assert!(note.starts_with(table), "{note}");
}

#[test]
fn stored_responses_are_pinned() {
    let stored = |status, name, value| {
        stored_response(
            &http::Response::builder().status(status).header(name, value).body(Bytes::from("hi")).unwrap(),
        )
    };
    assert_eq!(stored(201, "location", "/p").bytes(), STORED);
    let with_trailers = b"\x01\xc8\x01\x01\x0ccontent-type\x10application/grpc\x01\x01\x0bgrpc-status\x010hi";
    assert_eq!(stored(200, "content-type", "application/grpc").bytes(), &with_trailers[..]);
}

on_both!(
    fingerprints_are_pinned,
    bindings_are_pinned,
    a_record_in_format_1_replays_to_its_caller,
    a_record_in_format_1_counted_its_compression_and_its_whole_query
);
