//! The real binary, on each store.

use std::process::Command;

use onceward_servers::{Mysql, PASSWORD, Postgres, Process, Redis, Relay, Signal, free_port, wait_until};
use onceward_sql::SqliteStore;
use serde_json::Value;
use tokio::task::JoinSet;

const PAYMENT: &str = r#"{"customerId": "Zoë 🦀", "currency": "EUR", "sum": 12345678901234567890.10}"#;

struct Service {
    process: Process,
    client: Client,
}

#[derive(Clone)]
struct Client(reqwest::Client, u16);

#[derive(Debug, PartialEq)]
struct Answer {
    status: u16,
    replayed: bool,
    body: String,
}

impl Service {
    fn start(store: &str) -> Self {
        Self::start_as(Command::new(env!("CARGO_BIN_EXE_payments")).args(["--store", store]))
    }

    fn start_as(command: &mut Command) -> Self {
        let port = free_port();
        let process = Process::spawn(command.args(["--listen", &format!("127.0.0.1:{port}")]));
        process.wait_for_log("listening");
        Self { process, client: Client(reqwest::Client::builder().no_proxy().build().unwrap(), port) }
    }
}

impl Client {
    async fn pay(&self, key: &str, body: &str) -> Answer {
        let request = self.0.post(format!("http://127.0.0.1:{}/api/payments", self.1)).body(body.to_owned());
        let request = request.header("Content-Type", "application/json");
        send(if key.is_empty() { request } else { request.header("Idempotency-Key", key) }).await
    }

    async fn get(&self, path: &str) -> Answer {
        send(self.0.get(format!("http://127.0.0.1:{}{path}", self.1))).await
    }
}

async fn send(request: reqwest::RequestBuilder) -> Answer {
    let response = request.send().await.unwrap();
    let (status, replayed) =
        (response.status().as_u16(), response.headers().contains_key("Idempotent-Replayed"));
    Answer { status, replayed, body: response.text().await.unwrap() }
}

/// Makes two payments, each asked for several times.
async fn pays_once(Service { client, process }: &Service, kind: &str) -> Answer {
    assert_eq!(client.get("/health").await.status, 200);
    assert!(client.get("/info").await.body.contains(&format!(r#""store":"{kind}""#)));
    assert_eq!(client.pay("", PAYMENT).await.status, 400);
    assert_eq!(client.pay("k", "{}").await.status, 400);

    let first = client.pay("k", PAYMENT).await;
    assert_eq!((first.status, first.replayed), (201, false), "{first:?}");
    assert!(first.body.contains(r#""customerId":"Zoë 🦀","currency":"EUR","sum":12345678901234567890.10,"#));
    let payment: Value = serde_json::from_str(&first.body).unwrap();
    payment["paymentId"].as_str().unwrap().parse::<uuid::Uuid>().unwrap();
    payment["createdAt"].as_str().unwrap().parse::<jiff::Timestamp>().unwrap();
    assert_eq!(payment["createdAt"], payment["updatedAt"]);

    let replay = Answer { replayed: true, ..first };
    assert_eq!(client.pay("k", PAYMENT).await, replay);
    assert_eq!(client.pay("k", &PAYMENT.replace(".10", ".11")).await.status, 409);

    let racers =
        (0..20).map(|_| client.clone()).map(|client| async move { client.pay("race", PAYMENT).await });
    let answers = JoinSet::from_iter(racers).join_all().await;
    assert!(answers.iter().all(|answer| matches!(answer.status, 201 | 425)), "{answers:?}");
    assert_eq!(answers.iter().filter(|answer| answer.status == 201 && !answer.replayed).count(), 1);
    assert!(!process.log().contains(PASSWORD));
    replay
}

async fn pays_once_across_a_crash(url: &str, kind: &str) -> String {
    let service = Service::start(url);
    let replay = pays_once(&service, kind).await;
    service.process.kill();
    assert_eq!(Service::start(url).client.pay("k", PAYMENT).await, replay);
    service.process.log()
}

const ROWS: &str = "SELECT customer_id, sum FROM payments";
const TWO_ROWS: &str = "Zoë 🦀\t12345678901234567890.10\nZoë 🦀\t12345678901234567890.10";

#[tokio::test]
async fn it_pays_once_in_memory() {
    let service = Service::start("memory://");
    pays_once(&service, "memory").await;
    assert_eq!(service.process.log().matches("payment made").count(), 2);
}

#[tokio::test]
async fn it_pays_once_on_sqlite() {
    let folder = tempfile::tempdir().unwrap();
    let url = format!("sqlite://{}/payments.db", folder.path().display());
    pays_once_across_a_crash(&url, "sqlite").await;
    let pool = SqliteStore::open(&url).await.unwrap().pool();
    let rows: Vec<(String, String)> = sqlx::query_as(ROWS).fetch_all(&pool).await.unwrap();
    assert_eq!(
        Vec::from_iter(rows.iter().map(|(customer, sum)| format!("{customer}\t{sum}"))).join("\n"),
        TWO_ROWS
    );
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn it_pays_once_on_postgres() {
    let url = Postgres::shared().new_database();
    pays_once_across_a_crash(&url, "postgres").await;
    assert_eq!(Postgres::shared().sql(&url, ROWS), TWO_ROWS);
}

#[tokio::test]
#[ignore = "needs MySQL or MariaDB"]
async fn it_pays_once_on_mysql() {
    let url = Mysql::shared().new_database();
    pays_once_across_a_crash(&url, "mysql").await;
    assert_eq!(Mysql::shared().sql(&url, ROWS), TWO_ROWS);
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn it_pays_once_on_redis_and_says_when_that_is_down() {
    let redis = Redis::start();
    assert_eq!(pays_once_across_a_crash(&redis.url(), "redis").await.matches("payment made").count(), 2);
    let relay = Relay::to(&redis.url());
    let service = Service::start(&relay.url());
    relay.cut();
    assert_eq!(service.client.get("/health").await.status, 503);
    assert_eq!(service.client.pay("new", PAYMENT).await.status, 503);
}

#[tokio::test]
async fn fields_are_taken_as_people_send_them_and_echoed_so() {
    let service = Service::start("memory://");
    for sum in ["100", "19.90", "0.1", "1e3", "1.5E-2", "9007199254740993", r#""19.90""#] {
        let fields = format!(r#""customerId":42,"currency":"usd","sum":{sum},"#);
        let answer =
            service.client.pay(&sum.replace('"', "q"), &format!(r#"{{{fields} "note": null}}"#)).await;
        assert!(answer.status == 201 && answer.body.contains(&fields), "{answer:?}");
    }
}

#[tokio::test]
async fn an_invalid_body_is_400_and_names_its_field() {
    let service = Service::start("memory://");
    let long = "0.12345678901234567890123456789012";
    let sums = ["0", "-5", "null", "true", r#""ten""#, "1e999999999", "1e-999", long, &format!("{long}e1")];
    let cases = sums.iter().map(|sum| ("sum", *sum)).chain([
        ("currency", r#""EURO""#),
        ("currency", "978"),
        ("customerId", r#"" ""#),
        ("customerId", r#""a\u0000""#),
        ("customerId", "{}"),
    ]);
    for (field, wrong) in cases {
        let fields = [("customerId", "1"), ("currency", r#""EUR""#), ("sum", "1")];
        let fields =
            fields.map(|(name, right)| format!("{name:?}: {}", if name == field { wrong } else { right }));
        let answer = service.client.pay("k", &format!("{{{}}}", fields.join(", "))).await;
        assert!(
            answer.status == 400 && answer.body.contains(&format!("{field} must")),
            "{wrong}: {answer:?}"
        );
    }
    for body in ["", "{", "null", r#"{"customerId": 1, "currency": "EUR"}"#] {
        assert_eq!(service.client.pay("k", body).await.status, 400, "{body}");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_duplicate_in_flight_is_425_and_sigterm_lets_the_first_finish() {
    let folder = tempfile::tempdir().unwrap();
    let mut by_default = Command::new(env!("CARGO_BIN_EXE_payments"));
    let service = Service::start_as(by_default.env_remove("PAYMENTS_STORE").current_dir(&folder));
    let pool = SqliteStore::open_path(folder.path().join("payments.db")).await.unwrap().pool();
    // A route's first request writes its key space to the store.
    assert_eq!(service.client.pay("first", PAYMENT).await.status, 201);
    let write_lock = pool.begin_with("BEGIN IMMEDIATE").await.unwrap();

    let twins = [service.client.clone(), service.client.clone()];
    let mut twins = JoinSet::from_iter(twins.map(|client| async move { client.pay("k", PAYMENT).await }));
    assert_eq!(twins.join_next().await.unwrap().unwrap().status, 425);
    service.process.signal(Signal::Term);
    wait_until("it drains", || service.process.log().contains("draining"));
    write_lock.rollback().await.unwrap();

    assert_eq!(twins.join_next().await.unwrap().unwrap().status, 201);
    assert!(service.process.wait().success());
    assert_eq!(sqlx::query(ROWS).fetch_all(&pool).await.unwrap().len(), 2);
}

#[test]
fn a_store_that_cannot_be_opened_ends_it_with_the_cause() {
    let process =
        Process::spawn(Command::new(env!("CARGO_BIN_EXE_payments")).args(["--store", "oracle://db"]));
    assert!(!process.wait().success());
    assert!(process.log().contains("oracle"), "{}", process.log());
}
