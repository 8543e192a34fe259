//! A request counts by its content, and a replay comes in an encoding that the retry accepts.

use std::io::Write;

use flate2::Compression;
use onceward::Policy;

use crate::support::{Call, Framework, Server, on_both, post};

const CONTENT: &[u8] = br#"{"a":1}"#;

pub(crate) fn gzip(content: &[u8], time: u32) -> Vec<u8> {
    let mut encoder = flate2::GzBuilder::new().mtime(time).write(Vec::new(), Compression::fast());
    encoder.write_all(content).unwrap();
    encoder.finish().unwrap()
}

/// [`CONTENT`] in each coding.
fn codings() -> [(&'static str, Vec<u8>); 5] {
    let mut deflate = flate2::write::ZlibEncoder::new(Vec::new(), Compression::best());
    deflate.write_all(CONTENT).unwrap();
    let zstd = zstd::encode_all(CONTENT, 3).unwrap();
    [
        ("GZip", gzip(CONTENT, 2)),
        ("deflate", deflate.finish().unwrap()),
        // One block that is not compressed, and an empty last one.
        ("br", [&[0x0b, 0x03, 0x80], CONTENT, &[0x03]].concat()),
        ("zstd, gzip", gzip(&zstd, 0)),
        ("zstd", zstd),
    ]
}

fn packed(key: &str, coding: &str, body: &[u8]) -> Call {
    post(key).json(body).with("content-encoding", coding).with("do-echo", "")
}

async fn a_request_counts_by_its_content(framework: Framework) {
    let server = Server::plain(framework).await;
    assert_eq!(server.send(packed("k", "gzip", &gzip(CONTENT, 1))).await.body, gzip(CONTENT, 1));
    for (coding, body) in codings() {
        assert_eq!(server.send(packed("k", coding, &body)).await.fate(), "replayed", "{coding}");
    }
    let calls = [post("k").json(r#"{ "a": 1.0 }"#), packed("k", "gzip", &gzip(br#"{"a":2}"#, 1))];
    assert_eq!(server.fates(calls).await, ["replayed", "request_mismatch"]);
}

async fn decompression_stops_at_the_limit_and_what_it_can_not_undo_counts_by_its_bytes(framework: Framework) {
    let server = Server::with(framework, Policy::new().limits_request(100_000)).await;
    assert_eq!(server.send(packed("k", "gzip", &gzip(&[0; 100_001], 0))).await.fate(), "request_too_large");
    // Its window would take a gibibyte.
    assert_eq!(server.send(packed("window", "br", &[0x11, 0x1e, 0, 0])).await.fate(), "ran");
    for coding in ["gzip", "compress"] {
        let calls = [b"a", b"a", b"b"].map(|body| packed(coding, coding, body));
        assert_eq!(server.fates(calls).await, ["ran", "replayed", "request_mismatch"]);
    }
}

fn answered_with(key: &str, coding: &str, body: &[u8]) -> Call {
    post(key).with("do-header", format!("content-encoding: {coding}")).with("do-hex", hex::encode(body))
}

async fn a_replay_is_decoded_unless_the_retry_accepts_its_encoding(framework: Framework) {
    let server = Server::plain(framework).await;
    for (coding, body) in codings() {
        server.send(answered_with(coding, coding, &body)).await;
        for accepted in ["gzip, deflate;q=0.5, br, zstd", "*"] {
            let replay = server.send(post(coding).with("accept-encoding", accepted)).await;
            assert_eq!((replay.header("content-encoding"), &replay.body[..]), (Some(coding), &body[..]));
        }
        let refusing = ["identity", "*, gzip;q=0, deflate; q=0.0, br;q=0, zstd;q=0"];
        for retry in refusing
            .map(|accepted| post(coding).with("accept-encoding", accepted))
            .into_iter()
            .chain([post(coding)])
        {
            let replay = server.send(retry).await;
            assert_eq!(
                (replay.is_replay(), replay.header("content-encoding"), &replay.body[..]),
                (true, None, CONTENT)
            );
        }
    }
}

async fn a_replay_that_is_too_large_to_decode_names_the_encoding_to_accept(framework: Framework) {
    let server = Server::with(framework, Policy::new().limits_response(2000)).await;
    server.send(answered_with("k", "gzip", &gzip(&[0; 3000], 0))).await;
    let refusal = server.send(post("k").with("accept-encoding", "identity")).await;
    assert!(refusal.json()["detail"].as_str().unwrap().contains("gzip in Accept-Encoding"));
    assert_eq!(server.send(post("k").with("accept-encoding", "gzip")).await.fate(), "replayed");
}

on_both!(
    a_request_counts_by_its_content,
    decompression_stops_at_the_limit_and_what_it_can_not_undo_counts_by_its_bytes,
    a_replay_is_decoded_unless_the_retry_accepts_its_encoding,
    a_replay_that_is_too_large_to_decode_names_the_encoding_to_accept,
);
