//! The contract of the transactional mode: records written inside the application's own transaction.

use super::contract::Store;
use super::op::{Op, Reply};
use crate::base::StoreError;

/// A unit of work that records share with the application's writes: a transaction that the engine began, or a
/// savepoint in one that the caller owns.
///
/// Dropping it, also in the middle of any call, undoes all that was written through it. The engine asks for the
/// [`connection`](Self::connection) only after an [`apply`](Self::apply) that had no operations or applied one, so the
/// unit may begin there. A lost conflict is an error of kind [`Restart`](super::StoreErrorKind::Restart).
pub trait Transaction: Send + Sized {
    /// What the application writes through. It offers no commit.
    type Connection: Send;

    /// Fails with [`Setup`](super::StoreErrorKind::Setup) if `store`, which is the engine's, visibly keeps its records
    /// elsewhere than this unit writes them. It asks no server, so it accepts what it can't tell apart.
    fn verify(&self, store: &dyn Store) -> Result<(), StoreError>;

    /// The connection inside this unit of work.
    fn connection(&mut self) -> &mut Self::Connection;

    /// Applies claims and takeovers by the rules of [`Action`](super::Action), with one reply each, in order. The
    /// ids are distinct. A committed duplicate raises no error in the transaction. What is applied stays locked
    /// against both modes until the transaction ends. It may be refused once the connection has been taken.
    ///
    /// The engine commits a claim that has no result only together with its completion, so the store may hold a
    /// lock in its place and write the record at [`commit`](Self::commit).
    fn apply(
        &mut self,
        ops: &[Op],
        rivals: Rivals,
    ) -> impl Future<Output = Result<Vec<Reply>, StoreError>> + Send;

    /// Undoes all that was written through the [`connection`](Self::connection), and keeps the claims and their locks,
    /// so that a [`commit`](Self::commit) records the result alone. The connection is not used afterwards.
    ///
    /// It works after a statement has failed, and after a nested transaction failed to begin or was left open. If the
    /// claims are gone, the error is [`Restart`](super::StoreErrorKind::Restart). After any error the unit can't commit.
    fn discard_writes(&mut self) -> impl Future<Output = Result<(), StoreError>> + Send;

    /// Applies `completion`, an [`Update`](super::Action::Update) that carries the whole head and the result of a
    /// claim made here, and makes the unit's writes stand. The claim holds however long the work took.
    ///
    /// It is `Ok` only if the writes stand, so a transaction that an earlier statement has aborted is an error. A
    /// commit that was sent and not confirmed is [`Uncertain`](super::StoreErrorKind::Uncertain).
    fn commit(self, completion: Option<&Op>) -> impl Future<Output = Result<(), StoreError>> + Send;

    /// Undoes the unit's writes, and frees its locks before it returns. The next [`apply`](Self::apply) begins it
    /// anew. If the caller's transaction is gone too, the error is [`Restart`](super::StoreErrorKind::Restart).
    fn reset(&mut self) -> impl Future<Output = Result<(), StoreError>> + Send;

    /// [Resets](Self::reset) the unit, and ends it.
    fn rollback(mut self) -> impl Future<Output = Result<(), StoreError>> + Send {
        async move { self.reset().await }
    }
}

/// A unit of work in a transaction that the caller owns: what it commits stands only once the caller commits too.
#[diagnostic::on_unimplemented(
    note = "begin a transaction of your own, pass `store.join(&mut transaction)`, and commit after handling the events"
)]
pub trait Savepoint: Transaction {
    /// Promises that nobody will ask for the [`connection`](Transaction::connection), so the unit need not prepare
    /// for an operation's writes.
    fn forgo_connection(&mut self) {}
}

/// What to do about a rival transaction that holds a record and has not committed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Rivals {
    /// Answer [`Reply::Locked`] at once.
    Report,
    /// Wait this long at most for it to end, then judge by what it left. A wait that runs out is
    /// [`Reply::Locked`].
    Await(std::time::Duration),
}

/// A database on which the engine can begin transactions of its own.
pub trait Database: Clone + Send + Sync + 'static {
    /// Its transactions.
    type Transaction: Transaction + 'static;

    /// Whether its units answer replays before they take a connection or a lock. If not, the engine reads the record
    /// before each claim.
    const READS_FIRST: bool = false;

    /// Fails with [`Setup`](super::StoreErrorKind::Setup) unless `store`, which is the engine's, keeps its records where
    /// this database's transactions write them. An outage is an error of another kind.
    ///
    /// The first call for a store may write a short-lived record and wait for a connection. Once it has succeeded,
    /// later ones ask no server. Cancelling it is harmless.
    fn verify(&self, store: &dyn Store) -> impl Future<Output = Result<(), StoreError>> + Send;

    /// Makes a unit of work for a new transaction. It may put off taking a connection until it needs one.
    fn begin(&self) -> impl Future<Output = Result<Self::Transaction, StoreError>> + Send;
}
