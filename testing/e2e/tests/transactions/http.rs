//! The transactional layer and its `Tx`.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use axum::Router;
use axum::body::{Body, Bytes};
use axum::extract::{Path, State};
use axum::http::{Request, StatusCode};
use axum::response::{IntoResponse, Response};
use axum::routing::{any, post};
use futures_util::future::join_all;
use futures_util::stream;
use onceward::Policy;
use onceward::policy::OnConflict;
use onceward_e2e::Backend;
use onceward_http::{Code, IdempotencyLayer, Problem, Tx, Verdict};
use onceward_servers::Relay;
use onceward_sql::SqlDatabase;
use sqlx::Database;
use tokio::sync::Notify;
use tower::ServiceExt;

use crate::bench::{Bench, effect, until, waits_for};

rules! {
    the_reply_comes_after_the_commit_and_is_replayed,
    a_released_status_a_panic_and_a_broken_stream_roll_back,
    a_kept_error_is_recorded_without_its_writes_unless_it_asks_to_commit,
    a_handler_that_outlasts_the_timeout_rolls_back,
    a_commit_that_fails_is_no_success,
    a_transaction_kept_past_the_handler_is_an_error,
    a_request_with_no_key_gets_its_transaction,
    duplicates_in_flight_are_rejected_or_get_the_replay,
    the_work_goes_on_when_the_client_hangs_up,
    misuse_is_reported_and_leaves_nothing;
    on servers:
    a_commit_that_is_not_confirmed_is_no_success,
}

struct Shop<S: Backend> {
    router: Router,
    scene: Arc<Scene<S>>,
}

struct Scene<S: Backend> {
    entered: Notify,
    may_go_on: Notify,
    kept: Mutex<Option<Tx<SqlDatabase<S>>>>,
}

#[derive(Debug, PartialEq)]
struct Answer {
    status: u16,
    code: Option<Code>,
    replayed: bool,
    body: Bytes,
}

/// Has effect `n`, and then ends as it is told to.
async fn handler<S: Backend>(
    State(scene): State<Arc<Scene<S>>>,
    Path(n): Path<i64>,
    headers: axum::http::HeaderMap,
    mut transaction: Tx<SqlDatabase<S>>,
) -> Response {
    effect::<S>(transaction.connection(), n).await.unwrap();
    let chunks = |last| Body::from_stream(stream::iter([Ok("a"), last])).into_response();
    match headers["ending"].to_str().unwrap() {
        "panic" => panic!("the panic that the test asks for"),
        "stream" => return chunks(Ok("b")),
        "broken stream" => return chunks(Err("broken")),
        "keep it" => *scene.kept.lock().unwrap() = Some(transaction),
        "pause" => {
            scene.entered.notify_one();
            scene.may_go_on.notified().await;
        }
        "decline after an error" => {
            S::query(transaction.connection(), "INSERT INTO effects VALUES (NULL)".into()).await.unwrap_err();
            return StatusCode::PAYMENT_REQUIRED.into_response();
        }
        "decline and commit" => {
            return (StatusCode::PAYMENT_REQUIRED, axum::Extension(Verdict::Commit)).into_response();
        }
        "decline and say commit" => {
            return (StatusCode::PAYMENT_REQUIRED, [("idempotency-outcome", "commit")]).into_response();
        }
        "spoil it" => {
            let spoiler = if S::Db::NAME == "PostgreSQL" { "SELECT 1 / 0" } else { "ROLLBACK" };
            _ = S::query(transaction.connection(), spoiler.into()).await;
        }
        status => {
            return (status.parse::<StatusCode>().unwrap(), rand::random::<u64>().to_string())
                .into_response();
        }
    }
    (StatusCode::CREATED, rand::random::<u64>().to_string()).into_response()
}

impl<S: Backend> Shop<S> {
    fn new(bench: &Bench<S>, policy: Policy) -> Self {
        let scene =
            Arc::new(Scene { entered: Notify::new(), may_go_on: Notify::new(), kept: Mutex::new(None) });
        let layer = IdempotencyLayer::builder(&bench.engine)
            .policy(policy.ignore_headers(["ending"]))
            .build()
            .unwrap();
        let router = Router::new().route("/{n}", any(handler::<S>)).with_state(scene.clone());
        Self { router: router.layer(layer.transactional(bench.database.clone())), scene }
    }

    /// Effect `n` is under the key `n`.
    async fn post(&self, n: i64, ending: &str) -> Answer {
        let request = Request::post(format!("/{n}")).header("Idempotency-Key", n);
        send(&self.router, request.header("ending", ending)).await
    }
}

async fn send(router: &Router, request: axum::http::request::Builder) -> Answer {
    let (head, body) =
        router.clone().oneshot(request.body(Body::empty()).unwrap()).await.unwrap().into_parts();
    Answer {
        status: head.status.as_u16(),
        code: head.extensions.get().map(Problem::code),
        replayed: head.headers.contains_key("Idempotent-Replayed"),
        body: axum::body::to_bytes(body, usize::MAX).await.unwrap(),
    }
}

async fn the_reply_comes_after_the_commit_and_is_replayed<S: Backend>(bench: Bench<S>) {
    let (shop, elsewhere) =
        (Shop::new(&bench, Policy::new()), Shop::new(&bench.neighbour().await, Policy::new()));
    for (n, ending, status) in [(1, "201", 201), (2, "stream", 200)] {
        let first = shop.post(n, ending).await;
        assert_eq!((first.status, first.replayed, bench.effects().await.pop()), (status, false, Some(n)));
        assert_eq!(elsewhere.post(n, "500").await, Answer { replayed: true, ..first });
    }
    assert_eq!(shop.post(2, "500").await.body, "ab");
    assert_eq!(bench.effects().await, [1, 2]);
}

async fn a_released_status_a_panic_and_a_broken_stream_roll_back<S: Backend>(bench: Bench<S>) {
    let shop = Shop::new(&bench, Policy::new());
    for status in [400, 500, 504] {
        assert_eq!(shop.post(1, &status.to_string()).await.status, status);
    }
    for ending in ["panic", "broken stream"] {
        let answer = shop.post(1, ending).await;
        assert_eq!((answer.status, answer.code), (500, Some(Code::RolledBack)));
    }
    assert!(bench.effects().await.is_empty());
    assert_eq!((shop.post(1, "201").await.status, bench.effects().await), (201, vec![1]));
}

async fn a_kept_error_is_recorded_without_its_writes_unless_it_asks_to_commit<S: Backend>(bench: Bench<S>) {
    let shop = Shop::new(&bench, Policy::new().key_required(false));
    for (n, ending) in
        [(1, "402"), (2, "decline after an error"), (3, "decline and commit"), (4, "decline and say commit")]
    {
        let declined = shop.post(n, ending).await;
        assert_eq!((declined.status, declined.code), (402, None));
        assert_eq!(shop.post(n, "201").await, Answer { replayed: true, ..declined });
        assert_eq!(
            send(&shop.router, Request::post(format!("/{n}")).header("ending", ending)).await.status,
            402
        );
    }
    assert_eq!(Shop::new(&bench, Policy::new().store_body(false)).post(5, "402").await.status, 402);
    assert_eq!(bench.effects().await, [3, 3, 4, 4]);
}

async fn a_handler_that_outlasts_the_timeout_rolls_back<S: Backend>(bench: Bench<S>) {
    let shop = Shop::new(&bench, Policy::new().timeout(Duration::from_millis(200)));
    assert_eq!(shop.post(1, "pause").await.code, Some(Code::RolledBack));
    let patient = Shop::new(&bench, Policy::new().on_conflict(OnConflict::Wait));
    let retry = patient.post(1, "201").await;
    assert_eq!((retry.status, retry.replayed, bench.effects().await), (201, false, vec![1]));
}

async fn a_commit_that_fails_is_no_success<S: Backend>(bench: Bench<S>) {
    let shop = Shop::new(&bench, Policy::new().key_required(false));
    let keyless = send(&shop.router, Request::post("/9").header("ending", "spoil it")).await;
    for answer in [keyless, shop.post(1, "spoil it").await] {
        assert_eq!((answer.status, answer.code), (503, Some(Code::StoreUnavailable)));
    }
    assert_eq!((shop.post(1, "201").await.status, bench.effects().await), (201, vec![1]));
    // Each of the pool's connections still has real transactions.
    for _ in 0..5 {
        assert_eq!(shop.post(2, "500").await.status, 500);
    }
    assert_eq!(bench.effects().await, [1]);
}

async fn a_transaction_kept_past_the_handler_is_an_error<S: Backend>(bench: Bench<S>) {
    let shop = Shop::new(&bench, Policy::new().on_conflict(OnConflict::Wait));
    let answer = shop.post(1, "keep it").await;
    assert_eq!((answer.status, answer.code), (500, Some(Code::Misconfigured)));
    let kept = shop.scene.kept.lock().unwrap().take();
    drop(kept.unwrap());
    let retry = shop.post(1, "201").await;
    assert_eq!((retry.status, retry.replayed, bench.effects().await), (201, false, vec![1]));
}

async fn a_request_with_no_key_gets_its_transaction<S: Backend>(bench: Bench<S>) {
    let shop = Shop::new(&bench, Policy::new().key_required(false));
    for (method, n, status) in
        [("POST", 1, 201), ("POST", 1, 201), ("POST", 8, 500), ("GET", 2, 200), ("GET", 9, 404)]
    {
        let request = Request::builder().method(method).uri(format!("/{n}")).header("ending", status);
        assert_eq!(send(&shop.router, request).await.status, status);
    }
    let unguarded = Shop::new(&bench, Policy::new().enabled(false));
    for status in [201, 500, 201] {
        assert_eq!(unguarded.post(3, &status.to_string()).await.status, status);
    }
    assert_eq!(bench.effects().await, [1, 1, 2, 3, 3]);
}

async fn duplicates_in_flight_are_rejected_or_get_the_replay<S: Backend>(bench: Bench<S>) {
    let shop = Shop::new(&bench, Policy::new());
    let patient = Shop::new(&bench, Policy::new().on_conflict(OnConflict::Wait));
    let duplicates = async {
        shop.scene.entered.notified().await;
        assert_eq!(shop.post(1, "201").await.code, Some(Code::InProgress));
        let waiters = join_all((0..20).map(|_| patient.post(1, "201")));
        waits_for(waiters, async { shop.scene.may_go_on.notify_one() }).await
    };
    let (first, replays) = tokio::join!(shop.post(1, "pause"), duplicates);
    let replay = Answer { replayed: true, ..first };
    assert!(replays.iter().all(|answer| *answer == replay), "{replays:?}");
    assert_eq!(bench.effects().await, [1]);
}

async fn the_work_goes_on_when_the_client_hangs_up<S: Backend>(bench: Bench<S>) {
    let shop = Shop::new(&bench, Policy::new());
    tokio::select! {
        answer = shop.post(1, "pause") => panic!("{answer:?}"),
        () = shop.scene.entered.notified() => {}
    }
    shop.scene.may_go_on.notify_one();
    until(async || bench.engine.is_idle()).await;
    assert!(shop.post(1, "500").await.replayed);
    assert_eq!(bench.effects().await, [1]);
}

async fn misuse_is_reported_and_leaves_nothing<S: Backend>(bench: Bench<S>) {
    let layer = IdempotencyLayer::new(&bench.engine).unwrap().transactional(bench.database.clone());
    let once = post(async |_: Tx<SqlDatabase<S>>| ());
    let twice = post(async |_: Tx<SqlDatabase<S>>, _: Tx<SqlDatabase<S>>| ());
    let router = Router::new()
        .route("/no-layer", once.clone())
        .route(
            "/two-layers",
            once.clone().layer::<_, std::convert::Infallible>(layer.clone()).layer(layer.clone()),
        )
        .route("/taken-twice", twice.layer(layer.clone()))
        .route("/right", once.layer(layer));
    for (path, status) in [("/no-layer", 500), ("/two-layers", 500), ("/taken-twice", 500), ("/right", 200)] {
        let answer = send(&router, Request::post(path).header("Idempotency-Key", "k")).await;
        assert_eq!(answer.status, status, "{path}: {answer:?}");
    }
}

async fn a_commit_that_is_not_confirmed_is_no_success<S: Backend>(bench: Bench<S>) {
    let relay = Relay::to(&bench.url);
    let shop = Shop::new(&bench.neighbour_at(&relay.url_in_the_clear()).await, Policy::new());
    let lose_the_reply = async {
        shop.scene.entered.notified().await;
        relay.drop_reply_to(b"COMMIT");
        shop.scene.may_go_on.notify_one();
    };
    let (answer, ()) = tokio::join!(shop.post(1, "pause"), lose_the_reply);
    assert_eq!((answer.status, answer.code), (500, Some(Code::OutcomeUnknown)));
    assert_eq!(serde_json::from_slice::<serde_json::Value>(&answer.body).unwrap()["retryable"], true);
    let retry = shop.post(1, "500").await;
    assert_eq!((retry.status, retry.replayed, bench.effects().await), (201, true, vec![1]));
}
