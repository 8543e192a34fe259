//! The transactional mode: claims a key inside the application's transaction, and commits the record with its writes.

use std::marker::PhantomData;
use std::time::Duration;

use tokio::time::Instant;

use super::admission::{Admission, ClaimWriter, outcome_of};
use super::attempt::Attempt;
use super::ending::{Ended, Ending};
use super::request::{Request, Start};
use super::run_loop::{Claim, Mode};
use crate::base::{Doubt, Error, Outcome, Refusal, Timestamp};
use crate::format::{OPERATION, REOPENED, Stored};
use crate::runtime::{ClaimMode, Engine, InFlightGuard, Operation, STORE_TIMEOUT, with_timeout};
use crate::store::{Action, Database, Op, Record, Reply, Rivals, StoreError, StoreErrorKind, Transaction};

/// A commit may have much to write.
const COMMIT_TIMEOUT: Duration = Duration::from_secs(30);
/// Each restart sees what the rival committed, so a second is rare.
const MAX_RESTARTS: usize = 5;

/// The transactional mode in a unit of a transaction that the caller owns. The unit is lent to the work if that is to
/// run, and is otherwise rolled back.
pub struct InTransaction<T> {
    unit: T,
    rivals: Rivals,
    result: Option<&'static Stored>,
}

impl<T> InTransaction<T> {
    /// A rival that has not committed counts as in progress.
    pub fn new(unit: T) -> Self {
        Self { unit, rivals: Rivals::Report, result: None }
    }

    /// For work whose result is known beforehand, and is written with the claim.
    pub(crate) fn with_result(unit: T, rivals: Rivals, result: &'static Stored) -> Self {
        Self { unit, rivals, result: Some(result) }
    }
}

/// The transactional mode in a transaction that the engine begins. It holds no connection while it waits for a rival,
/// and restarts the transaction if the claim loses a conflict.
pub struct OnDatabase<'a, D>(pub &'a D);

/// The right to run an operation inside a transaction. Dropping both rolls all back.
#[must_use = "nothing is committed until the claim is ended"]
pub struct TransactionClaim<T> {
    attempt: Attempt,
    /// Whether the commit is the real one, and not a savepoint's release.
    commits: bool,
    /// Whether the claim carried the result.
    is_complete: bool,
    _in_flight: InFlightGuard,
    _unit: PhantomData<fn(T)>,
}

impl<T: Transaction> Mode for InTransaction<T> {
    type Claim = TransactionClaim<T>;

    async fn begin(
        self,
        operation: &Operation,
        request: &Request<'_>,
    ) -> Result<Start<(Self::Claim, T)>, Error> {
        let Self { mut unit, rivals, result } = self;
        let start = async {
            unit.verify(operation.engine.store()).map_err(Refusal::from)?;
            let start =
                admit(operation, request, result, &mut JoinedWriter(&mut unit, rivals), false).await?;
            if matches!(&start, Start::Run(claim) if claim.attempt.0.mode == ClaimMode::Unguarded) {
                apply_in(&mut unit, &[], Rivals::Report).await.map_err(Refusal::from)?;
            }
            Ok(start)
        };
        let refused = match start.await {
            Ok(Start::Run(claim)) => return Ok(Start::Run((claim, unit))),
            Ok(Start::Replay(stored)) => Ok(Start::Replay(stored)),
            Err(error) => Err(error),
        };
        rollback(unit).await;
        refused
    }
}

impl<D: Database> Mode for OnDatabase<'_, D> {
    type Claim = TransactionClaim<D::Transaction>;

    async fn begin(
        self,
        operation: &Operation,
        request: &Request<'_>,
    ) -> Result<Start<(Self::Claim, D::Transaction)>, Error> {
        let (engine, database) = (&operation.engine, self.0);
        with_timeout(STORE_TIMEOUT, database.verify(engine.store())).await.map_err(Refusal::from)?;
        let mut writer = OwnedWriter { engine, database, open: None };
        let start = admit(operation, request, None, &mut writer, true).await;
        if !matches!(start, Ok(Start::Run(_))) {
            writer.release_connection().await;
        }
        Ok(match (start?, writer.open) {
            (Start::Replay(stored), _) => Start::Replay(stored),
            (Start::Run(claim), Some(transaction)) => Start::Run((claim, transaction)),
            (Start::Run(claim), None) => Start::Run((claim, begin_plain(database).await?)),
        })
    }
}

async fn admit<T>(
    operation: &Operation,
    request: &Request<'_>,
    result: Option<&Stored>,
    writer: &mut impl ClaimWriter,
    commits: bool,
) -> Result<Start<TransactionClaim<T>>, Error> {
    let admission = Admission::new(operation, request)?.with_result(result);
    let in_flight =
        InFlightGuard::admit(&operation.engine).inspect_err(|_| admission.report(Outcome::Overloaded))?;
    // Boxed, or a caller's future would nest deeper than the compiler allows by default.
    Ok(Box::pin(admission.enter(writer)).await?.map(|claim| {
        let is_complete = result.is_some();
        TransactionClaim {
            attempt: Attempt(claim),
            commits,
            is_complete,
            _in_flight: in_flight,
            _unit: PhantomData,
        }
    }))
}

impl<T: Transaction> Claim for TransactionClaim<T> {
    type Unit = T;

    fn attempt(&self) -> &Attempt {
        &self.attempt
    }

    /// Commits what is kept, with the operation's writes unless it is a failure, and rolls anything else back. If it is
    /// cancelled, record and writes still stand or fall together.
    async fn finish(self, unit: Option<T>, ending: Ending) -> Result<Ended, Error> {
        let claim = &self.attempt.0;
        let (outcome, earlier_doubt) = (ending.outcome(), claim.progress.lock().close().earlier_doubt);
        let committed = match (unit, ending) {
            (Some(unit), Ending::Keep(stored)) => self.commit(unit, &stored).await,
            (Some(unit), Ending::KeepFailure(stored)) => self.commit_alone(unit, &stored).await,
            (unit, _) => {
                let undone = if let Some(unit) = unit { undo(unit).await } else { Ok(()) };
                // The rollback brings back the record that a leased attempt left.
                claim.report(if earlier_doubt { Outcome::Unknown } else { Outcome::Failure });
                return undone.map(|()| if earlier_doubt { Ended::Unknown } else { Ended::Settled });
            }
        };
        claim.report(committed.as_ref().map_or_else(outcome_of, |()| outcome));
        committed.map(|()| Ended::Settled)
    }
}

impl<T: Transaction> TransactionClaim<T> {
    /// Commits the result without the operation's writes.
    async fn commit_alone(&self, mut unit: T, stored: &Stored) -> Result<(), Error> {
        if self.attempt.0.mode == ClaimMode::Unguarded {
            return undo(unit).await;
        }
        if let Err(error) = with_timeout(STORE_TIMEOUT, unit.discard_writes()).await {
            undo(unit).await?;
            return Err(Refusal::from(error).into());
        }
        self.commit(unit, stored).await
    }

    async fn commit(&self, unit: T, stored: &Stored) -> Result<(), Error> {
        let (claim, asked) = (&self.attempt.0, Instant::now());
        let completion = (claim.mode == ClaimMode::Transactional && !self.is_complete).then(|| {
            let result = claim.operation.engine.0.sealer.seal(&claim.id, OPERATION, stored);
            let head = claim.progress.lock().head().clone();
            claim.update(head, Some(result), Duration::ZERO, claim.operation.settings().ttl)
        });
        commit(unit, completion.as_ref()).await?;
        if let (true, Some(cache)) = (self.commits, claim.operation.cache())
            && let Some(write) = completion.as_ref().and_then(|op| op.action.write())
        {
            cache.fill(claim.id, &write.record(Timestamp(0)), asked);
        }
        Ok(())
    }
}

impl<T> Drop for TransactionClaim<T> {
    fn drop(&mut self) {
        let claim = &self.attempt.0;
        claim.operation.engine.0.waiters.wake(&claim.id);
    }
}

/// Begins a transaction that claims nothing, for a request that needs no key.
pub async fn begin_plain<D: Database>(database: &D) -> Result<D::Transaction, Refusal> {
    let mut transaction = with_timeout(STORE_TIMEOUT, database.begin()).await?;
    apply_in(&mut transaction, &[], Rivals::Report).await?;
    Ok(transaction)
}

/// Commits, with a timeout. An error says whether the writes may stand.
pub async fn commit(transaction: impl Transaction, completion: Option<&Op>) -> Result<(), Error> {
    with_timeout(COMMIT_TIMEOUT, transaction.commit(completion)).await.map_err(|error| match error.kind() {
        StoreErrorKind::Uncertain => Error::MayHaveRun(Doubt::CommitUnconfirmed(error)),
        _ => Error::NotRun(error.into()),
    })
}

/// Rolls back, with a timeout. It can't fail, since a transaction that is dropped is rolled back too.
pub async fn rollback(transaction: impl Transaction) {
    _ = undo(transaction).await;
}

/// Rolls back after an operation. It fails only if the caller's own transaction is gone too, since the caller's
/// commit would then succeed with nothing to commit.
async fn undo(transaction: impl Transaction) -> Result<(), Error> {
    match with_timeout(STORE_TIMEOUT, transaction.rollback()).await {
        Err(error) if error.kind() == StoreErrorKind::Restart => return Err(Error::NotRun(error.into())),
        Err(error) => tracing::debug!(%error, "a rollback failed"),
        Ok(()) => {}
    }
    Ok(())
}

pub(crate) async fn apply_in(
    transaction: &mut impl Transaction,
    ops: &[Op],
    rivals: Rivals,
) -> Result<Vec<Reply>, StoreError> {
    let waiting = if let Rivals::Await(max_wait) = rivals { max_wait } else { Duration::ZERO };
    let replies = with_timeout(STORE_TIMEOUT + waiting, transaction.apply(ops, rivals)).await?;
    if replies.len() == ops.len() {
        Ok(replies)
    } else {
        Err(StoreError::uncertain("it miscounted its replies"))
    }
}

async fn claim_in(transaction: &mut impl Transaction, op: &Op, rivals: Rivals) -> Result<Reply, StoreError> {
    let replies = apply_in(transaction, std::slice::from_ref(op), rivals).await?;
    Ok(replies.into_iter().next().unwrap_or(Reply::Refused))
}

/// Claims in the caller's transaction.
struct JoinedWriter<'a, T>(&'a mut T, Rivals);

impl<T: Transaction> ClaimWriter for JoinedWriter<'_, T> {
    const MODE: ClaimMode = ClaimMode::Transactional;
    const READS_COMMITTED: bool = false;

    async fn claim(&mut self, op: &Op) -> Result<Reply, StoreError> {
        claim_in(self.0, op, self.1).await
    }

    async fn release_connection(&mut self) {
        // A lock that is kept would keep a leased holder from renewing. After a failure the next claim fails too.
        if let Err(error) = with_timeout(STORE_TIMEOUT, self.0.reset()).await {
            tracing::debug!(%error, "a rollback failed");
        }
    }
}

/// Claims in transactions of the engine's own.
struct OwnedWriter<'a, D: Database> {
    engine: &'a Engine,
    database: &'a D,
    open: Option<D::Transaction>,
}

impl<D: Database> OwnedWriter<'_, D> {
    /// Looks for the key's result before it claims. The read shares a batch and needs no pooled connection, so replays
    /// are answered while slow operations have the whole pool, which is when clients retry.
    async fn replay_or_claim(&mut self, op: &Op) -> Result<Reply, StoreError> {
        if !D::READS_FIRST && matches!(op.action, Action::Claim(_)) {
            let read = Op { id: op.id, action: Action::Read };
            let reply = Box::pin(self.engine.0.batcher.send(&read)).await?;
            if matches!(&reply, Reply::Found(Record { result: Some(result), .. }) if result != REOPENED) {
                return Ok(reply);
            }
        }
        self.claim_restarting(op).await
    }

    /// Claims, and restarts the transaction after a lost conflict.
    async fn claim_restarting(&mut self, op: &Op) -> Result<Reply, StoreError> {
        for _ in 0..MAX_RESTARTS {
            let transaction = match &mut self.open {
                Some(open) => open,
                closed => closed.insert(self.database.begin().await?),
            };
            match claim_in(transaction, op, Rivals::Report).await {
                Err(error) if error.kind() == StoreErrorKind::Restart => self.release_connection().await,
                outcome => return outcome,
            }
        }
        Ok(Reply::Locked)
    }
}

impl<D: Database> ClaimWriter for OwnedWriter<'_, D> {
    const MODE: ClaimMode = ClaimMode::Transactional;
    const READS_COMMITTED: bool = true;

    async fn claim(&mut self, op: &Op) -> Result<Reply, StoreError> {
        let outcome = with_timeout(STORE_TIMEOUT, self.replay_or_claim(op)).await;
        if outcome.is_err() {
            // The connection may be dead or in mid-call, and dropping the transaction does not wait for it.
            self.open = None;
        }
        outcome
    }

    async fn release_connection(&mut self) {
        if let Some(transaction) = self.open.take() {
            rollback(transaction).await;
        }
    }
}
