//! Storage formats. Records outlive a deployment, so a change that fails these tests needs a new version.

use bytes::Bytes;
use onceward::Policy;
use onceward::fingerprint::Hasher;
use onceward::raw::{Ending, Request, Start, Stored};
use onceward::store::Action;
use onceward_http::stored_response;
use prost::Message;

use crate::grpc::framed;
use crate::grpc::server::{DESCRIPTORS, Order, labelled};
use crate::support::{Framework, Server, keyless, on_both, post};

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

async fn a_record_in_the_pinned_formats_is_replayed(framework: Framework) {
    let server = Server::plain(framework).await;
    let mut hasher = Hasher::new();
    hasher.part(b'm', b"POST");
    hasher.part(b'p', b"/pay");
    let (fingerprint, operation) = (hasher.finish(), server.engine.operation("http", Policy::new()).unwrap());
    let credentials = b"csid\n1\nhauthorization\nBearer a\nhx-tenant\nt\n";
    let Ok(Start::Run(lease)) =
        operation.begin(&Request { credentials, ..Request::new("k", &fingerprint) }).await
    else {
        panic!("the key is new");
    };
    lease.end(Ending::Keep(Stored::Value(STORED.into()))).await;
    let headers = [("x-tenant", "t"), ("cookie", "theme=x; sid=1"), ("authorization", "Bearer a")];
    let reply = server.send(post("k").json("").with_all(&headers)).await;
    assert_eq!(
        (reply.status.as_u16(), reply.header("location"), &reply.body[..]),
        (201, Some("/p"), &b"hi"[..])
    );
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

on_both!(fingerprints_are_pinned, a_record_in_the_pinned_formats_is_replayed);
