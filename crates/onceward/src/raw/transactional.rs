//! A claim inside the application's transaction, from its start to its commit.

use std::pin::pin;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use futures_util::FutureExt;
use tokio::time::{Instant, timeout};

use super::admission::Ledger;
use super::{Admission, Ending, Request, Start, outcome_of};
use crate::attempt::Mode;
use crate::engine::{Busy, STORE_PATIENCE, within};
use crate::record::REOPENED;
use crate::store::{Action, Database, Op, Record, Reply, Rivals, StoreError, StoreErrorKind, Transaction};
use crate::{Attempt, Doubt, Engine, Error, Operation, Outcome, Refusal, Timestamp};

/// A commit may have much to write.
const COMMIT_TIMEOUT: Duration = Duration::from_secs(30);
/// How long a claim goes on before its record is read beside it, and how long such a read may take. With the claim after it, a refusal still comes within 5 seconds.
const GLANCE: Duration = Duration::from_millis(500);
/// Each restart sees what the rival committed, so a second is rare.
const MOST_RESTARTS: usize = 5;

/// The right to run an operation inside a transaction. Dropping both rolls all back.
#[must_use = "nothing is committed until the claim is ended"]
pub struct TransactionClaim {
    attempt: Attempt,
    /// Whether the commit is the real one, and not a savepoint's release.
    commits: bool,
    _busy: Busy,
}

impl Operation {
    /// Claims the request's key inside `unit`, which is part of a transaction that the caller owns. The unit is
    /// given back if the operation is to run, and is otherwise rolled back, as it is if this is cancelled.
    pub async fn begin_in<T: Transaction>(
        &self,
        mut unit: T,
        request: &Request<'_>,
    ) -> Result<Start<(TransactionClaim, T)>, Error> {
        match self.begin_with(request, &mut Joined(&mut unit), false).await {
            Ok(Start::Run(claim)) => {
                if claim.attempt.0.mode == Mode::Unguarded {
                    apply_in(&mut unit, &[], Rivals::Report).await.map_err(Refusal::from)?;
                }
                Ok(Start::Run((claim, unit)))
            }
            Ok(Start::Replay(stored)) => {
                rollback(unit).await;
                Ok(Start::Replay(stored))
            }
            Err(error) => {
                rollback(unit).await;
                Err(error)
            }
        }
    }

    /// Begins a transaction and claims the request's key in it. It holds no connection while it waits for a rival,
    /// and restarts the transaction if the claim loses a conflict. If it is cancelled, all is rolled back.
    pub async fn begin_on<D: Database>(
        &self,
        database: &D,
        request: &Request<'_>,
    ) -> Result<Start<(TransactionClaim, D::Transaction)>, Error> {
        let mut ledger = Owned { engine: &self.engine, database, open: None, has_waited: false };
        let start = self.begin_with(request, &mut ledger, true).await;
        if !matches!(start, Ok(Start::Run(_))) {
            ledger.step_back().await;
        }
        Ok(match (start?, ledger.open) {
            (Start::Replay(stored), _) => Start::Replay(stored),
            (Start::Run(claim), Some(transaction)) => Start::Run((claim, transaction)),
            (Start::Run(claim), None) => Start::Run((claim, begin_plain(database).await?)),
        })
    }

    async fn begin_with(
        &self,
        request: &Request<'_>,
        ledger: &mut impl Ledger,
        commits: bool,
    ) -> Result<Start<TransactionClaim>, Error> {
        let admission = Admission::new(self, request)?;
        let busy = Busy::admit(&self.engine).inspect_err(|_| admission.report(Outcome::Overloaded))?;
        // Boxed, or a caller's future would nest deeper than the compiler allows by default.
        Ok(match Box::pin(admission.enter(ledger)).await? {
            Start::Run(held) => {
                if commits && held.mode == Mode::Transactional {
                    self.engine.0.uncommitted.lock().insert(held.id);
                }
                Start::Run(TransactionClaim { attempt: Attempt(held), commits, _busy: busy })
            }
            Start::Replay(stored) => Start::Replay(stored),
        })
    }
}

impl TransactionClaim {
    /// The attempt that it is for.
    pub fn attempt(&self) -> &Attempt {
        &self.attempt
    }

    /// Commits what is kept together with the operation's writes, and rolls anything else back. If it is cancelled,
    /// record and writes still stand or fall together.
    pub async fn end(self, transaction: impl Transaction, ending: Ending) -> Result<(), Error> {
        let (held, asked) = (&self.attempt.0, Instant::now());
        let shared = &held.operation.engine.0;
        let Ending::Keep(stored) = &ending else {
            let undone = undo(transaction).await;
            held.report(Outcome::Failure);
            return undone;
        };
        let completion = (held.mode == Mode::Transactional).then(|| {
            let (head, result) =
                (held.progress.lock().close().head, shared.sealer.seal(&held.id, "", stored));
            held.update(head, Some(result), Duration::ZERO, held.operation.settings().ttl)
        });
        let committed = commit(transaction, completion.as_ref()).await;
        if let (Ok(()), true, Some(cache)) = (&committed, self.commits, held.operation.cache())
            && let Some(write) = completion.as_ref().and_then(|op| op.action.write())
        {
            cache.fill(held.id, &write.record(Timestamp(0)), asked);
        }
        held.report(committed.as_ref().map_or_else(outcome_of, |()| ending.outcome()));
        committed
    }
}

impl Drop for TransactionClaim {
    fn drop(&mut self) {
        let (id, shared) = (&self.attempt.0.id, &self.attempt.0.operation.engine.0);
        shared.uncommitted.lock().remove(id);
        shared.rooms.wake(id);
    }
}

/// Begins a transaction that claims nothing, for a request that needs no key.
pub async fn begin_plain<D: Database>(database: &D) -> Result<D::Transaction, Refusal> {
    let mut transaction = within(STORE_PATIENCE, database.begin()).await?;
    apply_in(&mut transaction, &[], Rivals::Report).await?;
    Ok(transaction)
}

/// Commits, with a timeout. An error says whether the writes may stand.
pub async fn commit(transaction: impl Transaction, completion: Option<&Op>) -> Result<(), Error> {
    within(COMMIT_TIMEOUT, transaction.commit(completion)).await.map_err(|error| match error.kind() {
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
pub(crate) async fn undo(transaction: impl Transaction) -> Result<(), Error> {
    match within(STORE_PATIENCE, transaction.rollback()).await {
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
    let waiting = if let Rivals::Await(patience) = rivals { patience } else { Duration::ZERO };
    let replies = within(STORE_PATIENCE + waiting, transaction.apply(ops, rivals)).await?;
    if replies.len() == ops.len() {
        Ok(replies)
    } else {
        Err(StoreError::uncertain("it miscounted its replies"))
    }
}

async fn claim_in(transaction: &mut impl Transaction, op: &Op) -> Result<Reply, StoreError> {
    let replies = apply_in(transaction, std::slice::from_ref(op), Rivals::Report).await?;
    Ok(replies.into_iter().next().unwrap_or(Reply::Refused))
}

/// Claims in the caller's transaction.
struct Joined<'a, T>(&'a mut T);

impl<T: Transaction> Ledger for Joined<'_, T> {
    const MODE: Mode = Mode::Transactional;
    const READS_COMMITTED: bool = false;

    async fn claim(&mut self, op: &Op) -> Result<Reply, StoreError> {
        claim_in(self.0, op).await
    }

    async fn step_back(&mut self) {
        // A lock that is kept would keep a leased holder from renewing. After a failure the next claim fails too.
        if let Err(error) = within(STORE_PATIENCE, self.0.reset()).await {
            tracing::debug!(%error, "a rollback failed");
        }
    }
}

/// Claims in transactions of the engine's own.
struct Owned<'a, D: Database> {
    engine: &'a Engine,
    database: &'a D,
    open: Option<D::Transaction>,
    /// Whether it has been told that a rival holds the record.
    has_waited: bool,
}

impl<D: Database> Owned<'_, D> {
    /// Claims, and restarts the transaction after a lost conflict.
    async fn claim_restarting(&mut self, op: &Op) -> Result<Reply, StoreError> {
        for _ in 0..MOST_RESTARTS {
            let transaction = match &mut self.open {
                Some(open) => open,
                closed => closed.insert(self.database.begin().await?),
            };
            match claim_in(transaction, op).await {
                Err(error) if error.kind() == StoreErrorKind::Restart => self.step_back().await,
                outcome => return outcome,
            }
        }
        Ok(Reply::Locked)
    }
}

/// The key's result, read in a batch and with no pooled connection.
async fn committed(engine: &Engine, op: &Op, patience: Duration) -> Result<Option<Reply>, StoreError> {
    let read = Op { id: op.id, action: Action::Read };
    let reply = within(patience, engine.0.batcher.send(&read)).await?;
    let Reply::Found(Record { result: Some(result), .. }) = &reply else { return Ok(None) };
    Ok((result != REOPENED).then_some(reply))
}

impl<D: Database> Ledger for Owned<'_, D> {
    const MODE: Mode = Mode::Transactional;
    const READS_COMMITTED: bool = true;

    async fn claim(&mut self, op: &Op) -> Result<Reply, StoreError> {
        // A crowd of duplicates would otherwise queue for the pool, ahead of other keys, only to hear this.
        if self.engine.0.uncommitted.lock().contains(&op.id) {
            self.has_waited = true;
            return Ok(Reply::Locked);
        }
        let (engine, is_claim) = (self.engine, matches!(op.action, Action::Claim(_)));
        let (may_glance, expects_replay) = (is_claim && !D::READS_FIRST, &engine.0.last_transaction_replayed);
        // If it fails, the claim finds out why.
        let glance = || Box::pin(committed(engine, op, GLANCE)).map(|read| read.ok().flatten());
        let found = match (self.has_waited && is_claim, may_glance && expects_replay.load(Relaxed)) {
            (true, _) => Box::pin(committed(engine, op, STORE_PATIENCE)).await?,
            // Retries come in crowds, and a new key should not pay for a read.
            (false, true) => glance().await,
            (false, false) => None,
        };
        expects_replay.store(found.is_some(), Relaxed);
        if let Some(reply) = found {
            return Ok(reply);
        }
        let (outcome, is_over) = {
            let (deadline, mut claiming) = (Instant::now() + STORE_PATIENCE, pin!(self.claim_restarting(op)));
            match timeout(GLANCE, &mut claiming).await {
                Ok(outcome) => (outcome, true),
                // Slow operations may have the whole pool, and that is when clients retry.
                Err(_) => match if may_glance { glance().await } else { None } {
                    Some(reply) => (Ok(reply), false),
                    None => {
                        (within(deadline.saturating_duration_since(Instant::now()), claiming).await, true)
                    }
                },
            }
        };
        if outcome.is_err() || !is_over {
            // The connection may be dead or in mid-call, and dropping the transaction does not wait for it.
            self.open = None;
        }
        let reply = outcome?;
        self.has_waited |= reply == Reply::Locked;
        expects_replay.store(matches!(reply, Reply::Found(Record { result: Some(_), .. })), Relaxed);
        Ok(reply)
    }

    async fn step_back(&mut self) {
        if let Some(transaction) = self.open.take() {
            rollback(transaction).await;
        }
    }
}
