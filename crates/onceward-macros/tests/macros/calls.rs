//! The shapes of function that it takes, and what their calls do.

use std::cell::Cell;
use std::fmt::Display;
use std::io;
use std::sync::{Arc, LazyLock};

use onceward::store::MemoryStore;
use onceward::{
    Attempt, BoxError, Codec, Doubt, Engine, Error, Recovery, Refusal, SerdeFailure, Verdict, idempotent,
};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::Shop;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
enum Bank {
    Unreachable,
    Declined,
    TimedOut,
}

impl SerdeFailure for Bank {
    fn verdict(&self) -> Verdict {
        match self {
            Self::Unreachable => Verdict::Release,
            Self::Declined => Verdict::Keep,
            Self::TimedOut => Verdict::Unknown,
        }
    }
}

/// JSON, backwards.
struct Mirror;

impl Codec for Mirror {
    fn encode<T: Serialize>(&self, value: &T) -> Result<Vec<u8>, BoxError> {
        Ok(onceward::Json.encode(value)?.into_iter().rev().collect())
    }

    fn decode<T: DeserializeOwned>(&self, bytes: &[u8]) -> Result<T, BoxError> {
        onceward::Json.decode(&Vec::from_iter(bytes.iter().rev().copied()))
    }
}

impl Shop {
    #[idempotent(engine = self.engine, name = "charge", key = order, skip(failure))]
    async fn charge(&self, order: u64, failure: Option<Bank>) -> Result<u32, Bank> {
        let run = self.count();
        failure.map_or(Ok(run), Err)
    }

    #[idempotent(
        engine = self.engine, name = "charge", key = order, fingerprint = (order,),
        recover = |_| async { Ok(if note.is_empty() { Recovery::NotDone } else { Recovery::Done(77) }) },
    )]
    async fn charge_or_recover(&self, order: u64, note: String) -> Result<u32, Bank> {
        Ok(self.count() + note.len() as u32)
    }

    #[idempotent(engine = self.engine, name = "order", key = order)]
    async fn order(&self, order: u64) -> Result<(u32, u32), Error<Bank>> {
        Ok((self.count(), self.charge(order, None).await?))
    }

    #[idempotent(engine = self.engine, name = "vote", key = format_args!("poll-{poll}"), scope = user)]
    async fn vote(&self, user: &str, poll: u8) -> io::Result<u32> {
        Ok(self.count())
    }

    #[idempotent(engine = self.engine, name = "checkout", key = "k", skip(crashes), resumable)]
    async fn checkout(&self, #[attempt] attempt: Attempt, crashes: bool) -> Result<(u32, u32), Error<()>> {
        let reservation = attempt.step("reserve", async |_| Ok(self.count())).await?;
        assert!(!crashes, "the crash that the test asks for");
        Ok((reservation, attempt.number()))
    }

    #[idempotent(engine = self.engine, name = "echo", key = key, codec = Mirror)]
    async fn echo<T>(&mut self, key: impl Display + Serialize, mut values: Vec<T>) -> Result<Vec<T>, String>
    where
        T: Serialize + DeserializeOwned,
    {
        *self.runs.get_mut() += 1;
        values.reverse();
        Ok(values)
    }
}

#[tokio::test]
async fn a_retry_gets_the_first_result() {
    let shop = Shop::new();
    for (order, run) in [(7, 1), (7, 1), (8, 2)] {
        assert_eq!(shop.charge(order, None).await.unwrap(), run);
    }
}

#[tokio::test]
async fn errors_keep_their_verdicts_apart() {
    let shop = Shop::new();
    assert!(matches!(shop.charge(1, Some(Bank::Unreachable)).await, Err(Error::Failed(Bank::Unreachable))));
    assert_eq!(shop.charge(1, None).await.unwrap(), 2);
    for failure in [Some(Bank::Declined), None] {
        assert!(matches!(shop.charge(2, failure).await, Err(Error::Failed(Bank::Declined))));
    }
    let timed_out = shop.charge(3, Some(Bank::TimedOut)).await;
    assert!(matches!(timed_out, Err(Error::MayHaveRun(Doubt::Reported(Bank::TimedOut)))));
    assert!(matches!(shop.charge(3, None).await, Err(Error::MayHaveRun(Doubt::Unsettled))));
    assert_eq!(shop.count(), 5);
}

#[tokio::test]
async fn a_recover_hook_may_borrow_what_the_body_uses() {
    let shop = Shop::new();
    for order in [1, 2] {
        shop.charge(order, Some(Bank::TimedOut)).await.unwrap_err();
    }
    assert_eq!(shop.charge_or_recover(1, "found".into()).await.unwrap(), 77);
    assert_eq!(shop.charge_or_recover(2, String::new()).await.unwrap(), 3);
}

#[tokio::test]
async fn nested_calls_under_one_key_keep_their_own_records() {
    let shop = Shop::new();
    assert_eq!(shop.order(7).await.unwrap(), (1, 2));
    assert_eq!(shop.order(7).await.unwrap(), (1, 2));
    assert_eq!(shop.charge(7, None).await.unwrap(), 2);
}

#[tokio::test]
async fn each_scope_has_its_own_keys_and_an_empty_one_is_refused() {
    let shop = Shop::new();
    for (user, run) in [("ann", 1), ("bo", 2), ("ann", 1)] {
        assert_eq!(shop.vote(user, 1).await.unwrap(), run);
    }
    assert!(matches!(shop.vote("", 1).await, Err(Error::NotRun(Refusal::Invalid(_)))));
}

#[tokio::test]
async fn a_resumable_function_goes_on_after_its_last_step() {
    let shop = Arc::new(Shop::new());
    let crashing = shop.clone();
    assert!(tokio::spawn(async move { crashing.checkout(true).await }).await.unwrap_err().is_panic());
    while !shop.engine.is_idle() {
        tokio::task::yield_now().await;
    }
    assert_eq!(shop.checkout(false).await.unwrap(), (1, 2));
}

#[tokio::test]
async fn generics_mutable_arguments_and_codecs_work() {
    let mut shop = Shop::new();
    for _ in 0..2 {
        assert_eq!(shop.echo(1, vec![1, 2]).await.unwrap(), [2, 1]);
        assert_eq!(shop.echo("b", vec!['x', 'y']).await.unwrap(), ['y', 'x']);
    }
    assert_eq!(shop.count(), 3);
    let operation = shop.engine.operation("echo", onceward::Policy::new()).unwrap();
    let call = operation.call::<Vec<u8>>("1").arguments(&(1, [1, 2]));
    let as_json = call.run(async |_| Err(())).await;
    assert!(matches!(as_json, Err(Error::MayHaveRun(Doubt::Unreadable(_)))));
}

#[tokio::test]
async fn the_body_may_return_early_and_use_any_names_and_stays_send() {
    static ENGINE: LazyLock<Engine> = LazyLock::new(|| Engine::new(MemoryStore::new()));
    type Outcome<T> = Result<T, BoxError>;

    #[idempotent(engine = ENGINE, name = "parse", key = operation)]
    async fn parse(operation: &str, key: Cell<u32>, fingerprint: u32) -> Outcome<u32> {
        if operation == "refused" {
            return Err(Box::new(io::Error::other("refused")));
        }
        Ok(operation.parse::<u32>()? + key.get() + fingerprint)
    }

    assert_eq!(tokio::spawn(parse("100", Cell::new(20), 3)).await.unwrap().unwrap(), 123);
    for text in ["refused", "x"] {
        assert!(matches!(parse(text, Cell::new(0), 0).await, Err(Error::MayHaveRun(Doubt::Reported(_)))));
    }
}

#[tokio::test]
async fn an_undeclared_error_runs_once_unless_on_error_releases() {
    #[idempotent(engine = engine, name = "held", key = "k", skip(runs))]
    async fn held(engine: &Engine, runs: &Cell<u32>) -> io::Result<()> {
        runs.set(runs.get() + 1);
        Err(io::ErrorKind::TimedOut.into())
    }

    #[idempotent(engine = engine, name = "released", key = "k", skip(runs), on_error = "release")]
    async fn released(engine: &Engine, runs: &Cell<u32>) -> io::Result<()> {
        runs.set(runs.get() + 1);
        Err(io::ErrorKind::TimedOut.into())
    }

    let (engine, runs) = (Engine::new(MemoryStore::new()), [Cell::new(0), Cell::new(0)]);
    for _ in 0..3 {
        assert!(matches!(held(&engine, &runs[0]).await, Err(Error::MayHaveRun(_))));
        assert!(matches!(released(&engine, &runs[1]).await, Err(Error::Failed(_))));
    }
    assert_eq!(runs.map(Cell::into_inner), [1, 3]);
}
