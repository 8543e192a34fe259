//! The handler. Request headers that start with `do-` tell it what to do, and take no part in a fingerprint.

use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use bytes::Bytes;
use futures_util::stream::{self, BoxStream, StreamExt};
use http::{HeaderMap, HeaderName, Response};
use onceward_http::{Attempt, Verdict};
use tokio::sync::{Semaphore, mpsc};

pub(crate) type Chunk = std::io::Result<Bytes>;

pub(crate) struct App {
    pub runs: AtomicUsize,
    pub steps: AtomicUsize,
    /// `do-hold` waits for a permit.
    pub gate: Semaphore,
    /// The body of the next `do-stream`.
    pub feed: Mutex<Option<mpsc::UnboundedReceiver<Chunk>>>,
}

pub(super) enum Content {
    Whole(Bytes),
    Stream(BoxStream<'static, Chunk>),
}

impl App {
    pub(super) fn new() -> Self {
        Self { runs: 0.into(), steps: 0.into(), gate: Semaphore::new(0), feed: Mutex::default() }
    }

    pub(super) async fn handle(
        &self,
        asked: &HeaderMap,
        body: Bytes,
        attempt: Option<Attempt>,
    ) -> Response<Content> {
        let run = self.runs.fetch_add(1, SeqCst) + 1;
        let wish = |name: &str| asked.get(name).map(|value| value.to_str().unwrap());
        if wish("do-hold").is_some() {
            self.gate.acquire().await.unwrap().forget();
        }
        assert!(wish("do-panic").is_none(), "as the test asked");
        let mut response = Response::builder().status(wish("do-status").unwrap_or("201"));
        for (name, value) in fields(asked, "do-header") {
            response = response.header(name, value);
        }
        if let Some(attempt) = &attempt {
            response = response.header("x-key", attempt.key()).header("x-attempt", attempt.number());
            response = response.header("x-downstream", attempt.downstream_key());
        }
        if wish("do-step").is_some() {
            let effect = async |_| Ok::<_, ()>(self.steps.fetch_add(1, SeqCst) + 1);
            response = response.header("x-step", attempt.unwrap().step("charge", effect).await.unwrap());
        }
        response = match wish("do-verdict") {
            Some("keep") => response.extension(Verdict::Keep),
            Some("release") => response.extension(Verdict::Release),
            Some(_) => response.extension(Verdict::Unknown),
            None => response,
        };
        let content = if wish("do-stream").is_some() {
            let mut feed = self.feed.lock().unwrap().take().unwrap();
            Content::Stream(stream::poll_fn(move |context| feed.poll_recv(context)).boxed())
        } else if let Some(size) = wish("do-size") {
            Content::Whole(vec![b'x'; size.parse().unwrap()].into())
        } else if let Some(digits) = wish("do-hex") {
            Content::Whole(hex::decode(digits).unwrap().into())
        } else {
            Content::Whole(if wish("do-echo").is_some() { body } else { format!("run {run}").into() })
        };
        response.body(content).unwrap()
    }
}

/// The `name: value` pairs in the lines of a header.
pub(super) fn fields(asked: &HeaderMap, wish: &str) -> Vec<(HeaderName, http::HeaderValue)> {
    let pairs = asked.get_all(wish).iter().map(|line| line.to_str().unwrap().split_once(':').unwrap());
    pairs.map(|(name, value)| (name.parse().unwrap(), value.trim().parse().unwrap())).collect()
}
