//! An engine on a store that fails on command, and calls that a test steers.

use std::sync::Arc;
use std::time::Duration;

use onceward::admin::{KeyInfo, KeyState};
use onceward::policy::{OnConflict, OnUnknown};
use onceward::raw::{Compare, First, Stored};
use onceward::store::{Action, Bytes, MemoryStore, Op, Record, RecordId, Reply, Store, Write};
use onceward::{
    Engine, EngineBuilder, Error, Fingerprint, Operation, Policy, Refusal, SerdeFailure, Verdict,
};
use onceward_testkit::{Faults, FaultyStore, TokioClock};
use serde::{Deserialize, Serialize};
use tokio::sync::oneshot;
use tokio::task::JoinHandle;
pub(crate) use tokio::time::{Instant, sleep};

pub(crate) const MS: Duration = Duration::from_millis(1);
pub(crate) const SECOND: Duration = Duration::from_secs(1);
pub(crate) const LEASE: Duration = Duration::from_secs(30);
pub(crate) const DAY: Duration = Duration::from_secs(24 * 3600);

macro_rules! assert_is {
    ($value:expr, $pattern:pat $(if $guard:expr)?) => {
        match $value {
            $pattern $(if $guard)? => {}
            other => panic!("{other:?} is not {}", stringify!($pattern $(if $guard)?)),
        }
    };
}
pub(crate) use assert_is;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Bank {
    Declined(u32),
    Unreachable,
    TimedOut,
}

impl SerdeFailure for Bank {
    fn verdict(&self) -> Verdict {
        match self {
            Self::Declined(_) => Verdict::Keep,
            Self::Unreachable => Verdict::Release,
            Self::TimedOut => Verdict::Unknown,
        }
    }
}

pub(crate) type Answer = Result<u32, Error<Bank>>;

/// Compares by binding, and then by fingerprint.
pub(crate) struct Caller(pub(crate) &'static [u8]);

impl Compare for Caller {
    fn check(&self, first: First<'_>, retry: &Fingerprint) -> Result<(), Error> {
        match (first.binding() == self.0, first.fingerprint() == *retry) {
            (false, _) => Err(Refusal::CallerMismatch.into()),
            (true, false) => Err(Refusal::RequestMismatch.into()),
            (true, true) => Ok(()),
        }
    }
}

/// One process.
pub(crate) struct Rig {
    pub(crate) engine: Engine,
    pub(crate) faults: Faults,
    pub(crate) store: Arc<MemoryStore>,
    pub(crate) clock: TokioClock,
}

impl Rig {
    pub(crate) fn new() -> Self {
        Self::with(|engine| engine)
    }

    pub(crate) fn with(set_up: impl FnOnce(EngineBuilder) -> EngineBuilder) -> Self {
        let clock = TokioClock::new();
        Self::on(Arc::new(MemoryStore::new().with_clock(clock)), clock, set_up)
    }

    /// Another process on the same records.
    pub(crate) fn peer(&self) -> Self {
        self.peer_with(|engine| engine)
    }

    pub(crate) fn peer_with(&self, set_up: impl FnOnce(EngineBuilder) -> EngineBuilder) -> Self {
        Self::on(self.store.clone(), self.clock, set_up)
    }

    fn on(
        store: Arc<MemoryStore>,
        clock: TokioClock,
        set_up: impl FnOnce(EngineBuilder) -> EngineBuilder,
    ) -> Self {
        let faulty = FaultyStore::new(store.clone());
        let faults = faulty.faults();
        let engine = set_up(Engine::builder(faulty).clock(clock).sweeps(false)).build().unwrap();
        Self { engine, faults, store, clock }
    }

    pub(crate) fn pay(&self) -> Operation {
        self.pay_with(Policy::new())
    }

    pub(crate) fn pay_with(&self, policy: Policy) -> Operation {
        self.engine.operation("pay", policy).unwrap()
    }

    pub(crate) async fn info(&self, key: &str) -> KeyInfo {
        self.engine.admin().find(key).await.unwrap().pop().expect("the key has no record")
    }

    pub(crate) async fn state(&self, key: &str) -> Option<KeyState> {
        self.engine.admin().find(key).await.unwrap().pop().map(|info| info.state)
    }

    pub(crate) async fn record(&self, key: &str) -> (RecordId, Record) {
        let id = self.info(key).await.id;
        match self.store.apply_now(&Op { id, action: Action::Read }) {
            Some(Reply::Found(record)) => (id, record),
            other => panic!("{other:?}"),
        }
    }

    /// Changes a record behind the engine's back. One with no result is then unknown.
    pub(crate) async fn tamper(&self, key: &str, change: impl FnOnce(&mut Bytes, &mut Option<Bytes>)) {
        let (id, record) = self.record(key).await;
        let (version, Record { owner, mut head, mut result, .. }) = (record.version(), record);
        change(&mut head, &mut result);
        let action =
            Action::TakeOver(version, Write { owner, head, result, lease: Duration::ZERO, keep: DAY });
        assert_eq!(self.store.apply_now(&Op { id, action }), Some(Reply::Applied));
    }

    pub(crate) fn ops_sent(&self, kind: fn(&Op) -> bool) -> usize {
        self.faults.log().iter().flat_map(|batch| &batch.ops).filter(|op| kind(op)).count()
    }
}

pub(crate) fn waits() -> Policy {
    Policy::new().on_conflict(OnConflict::Wait)
}

pub(crate) fn reruns() -> Policy {
    Policy::new().on_unknown(OnUnknown::Rerun)
}

pub(crate) fn json(text: &'static str) -> Stored {
    Stored::Value(text.into())
}

/// A call whose operation ends at once with `outcome`.
pub(crate) async fn ends(operation: &Operation, key: &str, outcome: Result<u32, Bank>) -> Answer {
    operation.call(key).run(|_| async move { outcome }).await
}

/// A call that must not run its operation.
pub(crate) async fn retry(operation: &Operation, key: &str) -> Answer {
    operation.call(key).run(|_| async { panic!("the operation ran") }).await
}

/// A call whose result is its attempt's number.
pub(crate) async fn attempt(operation: &Operation, key: &str) -> Answer {
    operation.call(key).run(|attempt| async move { Ok(attempt.number()) }).await
}

pub(crate) async fn make_unknown(operation: &Operation, key: &str) {
    assert_is!(ends(operation, key, Err(Bank::TimedOut)).await, Err(Error::MayHaveRun(_)));
}

pub(crate) fn spawn_call(operation: &Operation, key: &str, outcome: Result<u32, Bank>) -> JoinHandle<Answer> {
    let (operation, key) = (operation.clone(), key.to_owned());
    tokio::spawn(async move { ends(&operation, &key, outcome).await })
}

/// A call that is in the middle of its operation.
pub(crate) struct Holder {
    outcome: oneshot::Sender<Result<u32, Bank>>,
    task: JoinHandle<Answer>,
}

impl Holder {
    pub(crate) async fn start(operation: &Operation, key: &str) -> Self {
        let (operation, key) = (operation.clone(), key.to_owned());
        let ((outcome, ending), (started, start)) = (oneshot::channel(), oneshot::channel());
        let work = |_| async move {
            started.send(()).unwrap();
            ending.await.unwrap_or(Err(Bank::TimedOut))
        };
        let task = tokio::spawn(async move { operation.call(&key).run(work).await });
        start.await.expect("the operation did not start");
        Self { outcome, task }
    }

    pub(crate) async fn end(self, outcome: Result<u32, Bank>) -> Answer {
        self.outcome.send(outcome).unwrap();
        self.task.await.unwrap()
    }

    pub(crate) async fn cancel(self) {
        self.task.abort();
        assert!(self.task.await.unwrap_err().is_cancelled());
        sleep(MS).await;
    }
}

pub(crate) fn is_claim(op: &Op) -> bool {
    matches!(op.action, Action::Claim(_))
}

pub(crate) fn is_takeover(op: &Op) -> bool {
    matches!(op.action, Action::TakeOver(..))
}

pub(crate) fn is_completion(op: &Op) -> bool {
    matches!(&op.action, Action::Update(write) if write.result.is_some())
}

pub(crate) fn contains(bytes: &[u8], part: &str) -> bool {
    bytes.windows(part.len()).any(|window| window == part.as_bytes())
}
