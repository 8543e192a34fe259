//! Slow and absent readers of responses that are not stored. With no socket between, the clock can be paused.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

use axum::body::Body;
use axum::{Router, routing::post};
use bytes::Bytes;
use futures_util::{StreamExt, stream};
use http::{Request, Response};
use http_body_util::BodyExt;
use onceward::store::{Action, MemoryStore, Op};
use onceward::{Engine, Policy};
use onceward_http::IdempotencyLayer;
use onceward_testkit::{Fault, FaultyStore};
use tokio::time::sleep;
use tower::Service;

const SECOND: Duration = Duration::from_secs(1);
const CHUNK: usize = 10_000;
const CHUNKS: usize = 200;
const STORED: usize = 60_000;
const BUDGET: usize = 1_000_000;

/// `/large` and `/slow` answer with four times the limit, the one at once and the other over 200 seconds.
struct Api {
    router: Router,
    /// The bytes that handlers have given.
    made: Arc<AtomicUsize>,
}

impl Api {
    fn new() -> Self {
        Self::on(&Engine::new(MemoryStore::new()))
    }

    fn on(engine: &Engine) -> Self {
        let made = Arc::<AtomicUsize>::default();
        let streaming = |pause: Duration| {
            let made = made.clone();
            post(move || async move {
                Body::from_stream(stream::repeat(made).take(CHUNKS).then(move |made| async move {
                    if !pause.is_zero() {
                        sleep(pause).await;
                    }
                    made.fetch_add(CHUNK, SeqCst);
                    std::io::Result::Ok(Bytes::from(vec![0; CHUNK]))
                }))
            })
        };
        let policy = Policy::new().limits_request(1000).limits_response(500_000).timeout(2 * SECOND);
        let layer = IdempotencyLayer::builder(engine)
            .policy(policy.clone())
            .route("/unstored", policy.store_body(false))
            .max_buffered(BUDGET);
        let router = Router::new()
            .route("/large", streaming(Duration::ZERO))
            .route("/unstored", streaming(Duration::ZERO))
            .route("/slow", streaming(SECOND))
            .route("/stored/{name}", post(async || vec![0_u8; STORED]))
            .route("/small", post(async || "ok"))
            .layer(layer.build().unwrap());
        Self { router, made }
    }

    async fn post(&mut self, path: &str, key: &str) -> Response<Body> {
        let request = Request::post(path).header("idempotency-key", key).body(Body::empty()).unwrap();
        self.router.call(request).await.unwrap()
    }
}

#[tokio::test(start_paused = true)]
async fn what_waits_for_a_client_counts_against_the_budget_until_it_is_taken() {
    let mut api = Api::new();
    let mut unread = Vec::new();
    for key in ["1", "2"] {
        unread.push(api.post("/large", key).await);
        sleep(SECOND).await;
    }
    assert_eq!(api.post("/large", "3").await.status(), 503);
    for response in unread {
        assert_eq!(response.collect().await.unwrap().to_bytes().len(), CHUNKS * CHUNK);
    }
    assert_eq!(api.post("/large", "3").await.status(), 200);
}

#[tokio::test(start_paused = true)]
async fn unread_responses_far_over_the_budget_lock_out_no_other_path_caller_or_replay() {
    let api = Api::new();
    let send = async |path: &str, key: &str| {
        Api { router: api.router.clone(), made: Arc::default() }.post(path, key).await
    };
    assert_eq!(send("/small", "old").await.status(), 200);
    let keys = Vec::from_iter((0..20).map(|key| key.to_string()));
    let _unread = futures_util::future::join_all(keys.iter().map(|key| send("/slow", key))).await;
    sleep(25 * SECOND).await;
    assert!(api.made.load(SeqCst) > 4 * BUDGET);
    assert_eq!(send("/slow", "more").await.status(), 503);
    assert_eq!(send("/small", "new").await.status(), 200);
    let other =
        Request::post("/slow").header("idempotency-key", "other").header("authorization", "Bearer other");
    assert_eq!(api.router.clone().call(other.body(Body::empty()).unwrap()).await.unwrap().status(), 200);
    assert_eq!(send("/small", "old").await.headers()["idempotent-replayed"], "true");
}

#[tokio::test(start_paused = true)]
async fn results_that_wait_for_the_store_count_against_the_budget_until_they_land() {
    // On one path with ids, and on ever new paths, which only the bound on all of them stops.
    let numbered = |number: usize| number.to_string();
    let lettered = |number: usize| "x".repeat(number + 1);
    for (name, most) in [(numbered as fn(usize) -> String, BUDGET * 7 / 8), (lettered, BUDGET * 9 / 8)] {
        let store = FaultyStore::new(MemoryStore::new());
        let (faults, mut api) = (store.faults(), Api::on(&Engine::new(store)));
        assert_eq!(api.post("/small", "old").await.status(), 200);
        faults.decide(|ops| {
            let is_claim_or_read = |op: &Op| matches!(op.action, Action::Claim(_) | Action::Read);
            if ops.iter().all(is_claim_or_read) { Fault::Pass } else { Fault::Refuse }
        });
        let mut waiting = 0;
        while api.post(&format!("/stored/{}", name(waiting)), &name(waiting)).await.status() == 200 {
            waiting += 1;
            assert!(waiting * STORED <= most + STORED);
        }
        assert!(waiting * STORED > BUDGET * 3 / 4);
        assert_eq!(api.post("/small", "old").await.headers()["idempotent-replayed"], "true");

        faults.heal();
        sleep(2 * SECOND).await;
        assert_eq!(api.post("/stored/0", "new").await.status(), 200);
    }
}

#[tokio::test(start_paused = true)]
async fn responses_that_will_not_be_stored_wait_for_their_clients_when_the_budget_is_tight() {
    let mut api = Api::new();
    let mut unread = Vec::new();
    for key in ["1", "2", "3"] {
        unread.push(api.post("/unstored", key).await);
        sleep(SECOND).await;
    }
    assert!(api.made.load(SeqCst) < BUDGET);
    assert_eq!(api.post("/small", "k").await.status(), 200);
}

#[tokio::test(start_paused = true)]
async fn a_response_that_outlasts_the_timeout_after_a_hang_up_ends_as_not_stored() {
    let mut api = Api::new();
    drop(api.post("/slow", "k").await);
    sleep(210 * SECOND).await;
    assert_eq!(api.post("/slow", "k").await.status(), 410);
}

#[tokio::test(start_paused = true)]
async fn a_reader_may_pause_for_thirty_seconds_however_short_the_timeout() {
    let mut api = Api::new();
    for (key, pause, is_whole) in [("pauses", 29, true), ("stalls", 31, false)] {
        let response = api.post("/large", key).await;
        sleep(pause * SECOND).await;
        assert_eq!(response.collect().await.is_ok(), is_whole, "{key}");
        assert_eq!(api.post("/large", key).await.status(), 410);
    }
}

#[tokio::test(start_paused = true)]
async fn a_slow_reader_is_not_cut_off_while_its_queue_drains() {
    let mut api = Api::new();
    let _unread = api.post("/unstored", "unread").await;
    sleep(SECOND).await;
    let (mut body, mut taken) = (api.post("/unstored", "slow").await.into_body(), 0);
    while let Some(frame) = body.frame().await {
        taken += frame.unwrap().into_data().unwrap().len();
        sleep(10 * SECOND).await;
    }
    assert_eq!(taken, CHUNKS * CHUNK);
}
