//! Takes a request to a claim or to an answer. The leased and the transactional mode share this.
//!
//! It tries the cache and then claims the key. If a record is there already, it acts on the decision: it replays,
//! waits, asks a recover hook, or takes the record over.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::Instant;

use super::decision::{Evidence, Next, Rules, decide};
use super::recovery::{Findings, Recover, ask};
use super::request::{Request, Start};
use crate::base::{Doubt, Error, Outcome, Refusal, Timestamp};
use crate::format::{Head, Journal, OPERATION, Run, Stored, downstream_key};
use crate::policy::{KeyFormat, OnConflict};
use crate::runtime::{
    ClaimMode, ClaimState, Conflict, ConflictAction, Operation, Progress, STORE_TIMEOUT, Waiter, with_timeout,
};
use crate::store::{Action, Op, Owner, Record, RecordId, Reply, StoreError, Write};

const MAX_KEY_LENGTH: usize = 1024;
const MAX_FINGERPRINT_LENGTH: usize = 4097;
/// A call that keeps losing takeovers is up against live rivals, and is told so.
const MAX_LOST_RACES: u32 = 8;

/// Where claims are written: through the batcher, or inside a transaction.
pub(crate) trait ClaimWriter: Send {
    const MODE: ClaimMode;
    /// Whether what it reads is committed, and not perhaps its own transaction's write.
    const READS_COMMITTED: bool;

    /// Sends a claim or a takeover. [`Reply::Applied`] means that it is won.
    fn claim(&mut self, op: &Op) -> impl Future<Output = Result<Reply, StoreError>> + Send;

    /// Gives back its connection, if it can, before the call waits for something else.
    fn release_connection(&mut self) -> impl Future<Output = ()> + Send;
}

/// One call on its way in.
pub(crate) struct Admission<'a> {
    operation: &'a Operation,
    request: &'a Request<'a>,
    pub(crate) id: RecordId,
    started: Instant,
    /// The attempt that this call last met.
    met: u32,
    /// The attempt that this call last asked a hook about, whose number must not come again.
    doubted: u32,
    /// The result, if it is known beforehand and is therefore written with the claim.
    result: Option<&'a Stored>,
}

/// What to do about a record that was found.
pub(crate) enum NextAction {
    Replay(Stored),
    Wait,
    /// Run as the attempt with this number, after this write.
    TakeOver(u32, Write),
    LookAgain,
}

impl<'a> Admission<'a> {
    pub(crate) fn new(operation: &'a Operation, request: &'a Request<'a>) -> Result<Self, Refusal> {
        operation.check_key(request.key)?;
        if request.scope.is_some_and(<[u8]>::is_empty) {
            return Err(Refusal::Invalid("the scope is empty, so the caller is not known".into()));
        }
        if request.fingerprint.as_bytes().len() > MAX_FINGERPRINT_LENGTH {
            return Err(Refusal::Invalid(
                "a custom fingerprint may have 4,096 bytes at most; hash it".into(),
            ));
        }
        let (name, scope) =
            (request.operation.unwrap_or(operation.name()), request.scope.unwrap_or_default());
        let id = operation.engine.0.namespace.record_id(name, scope, request.key);
        Ok(Self { operation, request, id, started: Instant::now(), met: 0, doubted: 0, result: None })
    }

    pub(crate) fn with_result(self, result: Option<&'a Stored>) -> Self {
        Self { result, ..self }
    }

    /// Claims the key or finds its answer, and tells the listeners unless the call now runs.
    pub(crate) async fn enter<L: ClaimWriter>(
        mut self,
        writer: &mut L,
    ) -> Result<Start<Arc<ClaimState>>, Error> {
        if !self.operation.settings().enabled {
            return Ok(Start::Run(self.won(ClaimMode::Unguarded, 1, self.first_claim())));
        }
        let mut waiter = None;
        let start = match self.cached().await {
            Some(stored) => Ok(Start::Replay(stored)),
            None => self.contend(writer, &mut waiter).await,
        };
        if let Some(waiter) = waiter.filter(|_| !matches!(start, Err(Error::NotRun(Refusal::InProgress)))) {
            waiter.answered();
        }
        match &start {
            Ok(Start::Run(_)) => {}
            Ok(Start::Replay(_)) => self.report(Outcome::Replay),
            Err(error) => self.report(outcome_of(error)),
        }
        start
    }

    pub(crate) fn report(&self, outcome: Outcome) {
        let listeners = &self.operation.engine.0.listeners;
        listeners.outcome(outcome, self.operation.name(), self.request.key, self.met, self.started);
    }

    /// Anything but a clean replay is left to the store, which may know better.
    async fn cached(&mut self) -> Option<Stored> {
        let copy = Box::pin(self.operation.cache()?.get(&self.id)).await?;
        let head = Head::decode(&copy.head).ok()?;
        self.met = head.attempt;
        match self.decide(&copy, &head, Evidence::NONE).ok()? {
            Next::Replay(sealed) => self.operation.engine.0.sealer.open(&self.id, OPERATION, sealed).ok(),
            _ => None,
        }
    }

    async fn contend<L: ClaimWriter>(
        &mut self,
        writer: &mut L,
        waiter: &mut Option<Waiter<'a>>,
    ) -> Result<Start<Arc<ClaimState>>, Error> {
        let (mut conflicts, mut lost_races) = (0, 0);
        while lost_races < MAX_LOST_RACES {
            self.operation.engine.0.monitor.require_healthy().map_err(Refusal::from)?;
            let (write, asked) = (self.first_claim(), Instant::now());
            let claim = Op { id: self.id, action: Action::Claim(write.clone()) };
            let record = match writer.claim(&claim).await.map_err(Refusal::from)? {
                Reply::Applied => return Ok(Start::Run(self.won(L::MODE, self.doubted + 1, write))),
                Reply::Found(record) => Some(record),
                Reply::Locked => None,
                Reply::Full => return Err(Refusal::Overloaded("the idempotency store is full").into()),
                Reply::Absent | Reply::Refused => return Err(unexpected_reply().into()),
            };
            let next = match &record {
                Some(record) => self.judge(record, writer).await?,
                None => NextAction::Wait,
            };
            match (next, record) {
                (NextAction::Replay(stored), Some(record)) => {
                    self.fill_cache(&record, asked, L::READS_COMMITTED);
                    return Ok(Start::Replay(stored));
                }
                (NextAction::TakeOver(number, write), Some(record)) => {
                    let takeover =
                        Op { id: self.id, action: Action::TakeOver(record.version(), write.clone()) };
                    if writer.claim(&takeover).await.map_err(Refusal::from)? == Reply::Applied {
                        return Ok(Start::Run(self.won(L::MODE, number, write)));
                    }
                    lost_races += 1;
                }
                (NextAction::LookAgain, _) => lost_races += 1,
                _ => {
                    conflicts += 1;
                    writer.release_connection().await;
                    if !Box::pin(self.wait(waiter, conflicts)).await {
                        break;
                    }
                }
            }
        }
        Err(Refusal::InProgress.into())
    }

    async fn judge(&mut self, record: &Record, writer: &mut impl ClaimWriter) -> Result<NextAction, Error> {
        let head = Head::decode(&record.head)?;
        self.met = head.attempt;
        let Some(hook) = self.request.recover else { return self.judge_alone(record) };
        match self.decide(record, &head, Evidence::Pending)? {
            Next::Recover(runs) => {
                writer.release_connection().await;
                self.doubted = head.attempt.min(u32::MAX - 1);
                Box::pin(self.recover(hook, record, &head, &runs)).await
            }
            next => self.prepare(next, &head),
        }
    }

    /// Judges a record with no hook to ask.
    pub(crate) fn judge_alone(&self, record: &Record) -> Result<NextAction, Error> {
        let head = Head::decode(&record.head)?;
        self.prepare(self.decide(record, &head, Evidence::NONE)?, &head)
    }

    async fn recover(
        &self,
        hook: &dyn Recover,
        record: &Record,
        head: &Head<'_>,
        runs: &[Run],
    ) -> Result<NextAction, Error> {
        let (settings, shared) = (self.operation.settings(), &self.operation.engine.0);
        match ask(hook, head, &downstream_key(&self.id, OPERATION), runs, settings.recover_timeout).await {
            Findings::NotDone(cleared) => {
                self.prepare(self.decide(record, head, Evidence::NotDone(&cleared))?, head)
            }
            Findings::Done(stored) => {
                let sealed = shared.sealer.seal(&self.id, OPERATION, &stored);
                let write = Write::done(record.head.clone(), sealed, settings.ttl);
                let op = Op { id: self.id, action: Action::TakeOver(record.version(), write) };
                let reply =
                    with_timeout(STORE_TIMEOUT, shared.batcher.send(&op)).await.map_err(Refusal::from)?;
                Ok(if reply == Reply::Applied { NextAction::Replay(stored) } else { NextAction::LookAgain })
            }
        }
    }

    fn decide<'r>(
        &self,
        record: &'r Record,
        head: &Head<'r>,
        evidence: Evidence<'_>,
    ) -> Result<Next<'r>, Error> {
        let rules = Rules {
            on_unknown: self.operation.settings().on_unknown,
            resumable: self.operation.config.resumable,
        };
        decide(&self.id, record, head, self.request, rules, evidence)
    }

    /// Opens the result or makes the write that a decision calls for.
    fn prepare(&self, next: Next<'_>, last: &Head<'_>) -> Result<NextAction, Error> {
        let number = last.attempt.saturating_add(1);
        Ok(match next {
            Next::Replay(_) if let Some(known) = self.result => NextAction::Replay(known.clone()),
            Next::Replay(sealed) => {
                NextAction::Replay(self.operation.engine.0.sealer.open(&self.id, OPERATION, sealed)?)
            }
            Next::Wait => NextAction::Wait,
            Next::Recover(_) => NextAction::LookAgain,
            Next::Resume(journal) => NextAction::TakeOver(number, self.next_claim(number, last, &journal)),
            Next::Replace => NextAction::TakeOver(number, self.new_claim(number)),
        })
    }

    /// Says whether to try again.
    async fn wait(&self, waiter: &mut Option<Waiter<'a>>, tries: u32) -> bool {
        let settings = self.operation.settings();
        let action = match (&self.operation.config.conflict_handler, settings.on_conflict) {
            (Some(handler), _) => {
                handler(Conflict { key: self.request.key.into(), tries, waited: self.started.elapsed() })
                    .await
            }
            (None, OnConflict::Reject) => ConflictAction::Reject,
            (None, OnConflict::Wait) => ConflictAction::Wait,
        };
        let enter = || Waiter::enter(&self.operation.engine.0.waiters, self.id, settings.wait, self.started);
        match action {
            ConflictAction::Reject => false,
            ConflictAction::Wait => waiter.get_or_insert_with(enter).pause().await,
            ConflictAction::RetryIn(pause) => {
                waiter.get_or_insert_with(enter).pause_for(pause.max(Duration::from_millis(1))).await
            }
        }
    }

    fn fill_cache(&self, record: &Record, asked: Instant, is_committed: bool) {
        let Some(cache) = self.operation.cache() else { return };
        if is_committed {
            return cache.fill(self.id, record, asked);
        }
        // The store's own connections see only what is committed.
        let (cache, engine, id) = (cache.clone(), self.operation.engine.clone(), self.id);
        tokio::spawn(async move {
            let (read, asked) = (Op { id, action: Action::Read }, Instant::now());
            if let Ok(Reply::Found(record)) = with_timeout(STORE_TIMEOUT, engine.0.batcher.send(&read)).await
            {
                cache.fill(id, &record, asked);
            }
        });
    }

    /// The claim of a key that has no record.
    pub(crate) fn first_claim(&self) -> Write {
        self.new_claim(self.doubted + 1)
    }

    fn new_claim(&self, attempt: u32) -> Write {
        let Request { key, operation, fingerprint, binding, .. } = *self.request;
        self.claim_of(Head {
            attempt,
            created_at: self.operation.engine.0.clock.now().0.max(0).unsigned_abs(),
            claimed_after: 0,
            fingerprint: fingerprint.as_bytes(),
            caller: &[],
            operation: operation.unwrap_or(self.operation.name()),
            key,
            route: self.request.stored_route(),
            binding,
            journal: &[],
        })
    }

    fn next_claim(&self, attempt: u32, last: &Head<'_>, journal: &Journal<'_>) -> Write {
        let since_first = self.operation.engine.0.clock.now().since(Timestamp(last.created_at as i64));
        self.claim_of(Head {
            attempt,
            claimed_after: since_first.as_millis() as u64,
            journal: &journal.encode(),
            ..*last
        })
    }

    fn claim_of(&self, head: Head<'_>) -> Write {
        let (settings, head) = (self.operation.settings(), head.encode());
        match self.result {
            Some(result) => Write::done(
                head,
                self.operation.engine.0.sealer.seal(&self.id, OPERATION, result),
                settings.ttl,
            ),
            None => Write {
                owner: Owner::random(),
                head,
                result: None,
                lease: settings.lease,
                keep: settings.unknown_ttl(),
            },
        }
    }

    fn won(&self, mode: ClaimMode, number: u32, write: Write) -> Arc<ClaimState> {
        Arc::new(ClaimState {
            operation: self.operation.clone(),
            mode,
            id: self.id,
            owner: write.owner,
            key: self.request.key.into(),
            number,
            started: self.started,
            lease: Default::default(),
            progress: Mutex::new(Progress::new(write.head, number > 1)),
        })
    }
}

impl Operation {
    /// Tells the listeners of a call that was refused before it came to its claim.
    pub fn report_refusal(&self, key: &str, refusal: &Refusal) {
        let outcome = outcome_of(&refusal.clone().into());
        self.engine.0.listeners.outcome(outcome, self.name(), key, 0, Instant::now());
    }

    /// Checks a key's length, and its form against `key.format`.
    pub fn check_key(&self, key: &str) -> Result<(), Refusal> {
        let problem = match (key.len(), self.settings().key_format) {
            (0, _) => "is empty",
            (length, _) if length > MAX_KEY_LENGTH => "is longer than 1,024 bytes",
            (_, KeyFormat::Uuid) if key.parse::<uuid::fmt::Hyphenated>().is_err() => {
                "must be a UUID, such as 8e03978e-40d5-43e8-bc93-6894a57f9324"
            }
            _ => return Ok(()),
        };
        Err(Refusal::InvalidKey(problem.into()))
    }
}

pub(crate) fn outcome_of(error: &Error) -> Outcome {
    match error {
        Error::NotRun(Refusal::InProgress | Refusal::Restart(_)) => Outcome::Conflict,
        Error::NotRun(Refusal::RequestMismatch | Refusal::CallerMismatch) => Outcome::Mismatch,
        Error::NotRun(Refusal::Overloaded(_)) => Outcome::Overloaded,
        Error::MayHaveRun(Doubt::Unsettled | Doubt::Undeclared { .. } | Doubt::UnknownStatus(_)) => {
            Outcome::Unknown
        }
        _ => Outcome::StoreError,
    }
}

pub(crate) fn unexpected_reply() -> Refusal {
    Refusal::Store(StoreError::uncertain("its reply does not fit the operation"))
}
