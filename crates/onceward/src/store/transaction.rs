//! The contract of the transactional mode: records written inside the application's own transaction.

use super::{Op, Reply, StoreError};

/// A unit of work that records share with the application's writes: a transaction that the engine began, or a
/// savepoint in one that the caller owns.
///
/// Dropping it, also in the middle of any call, undoes all that was written through it. The engine calls
/// [`apply`](Self::apply), perhaps with no operations, before [`connection`](Self::connection), so the unit may
/// begin there. A lost conflict is an error of kind [`Restart`](super::StoreErrorKind::Restart).
pub trait Transaction: Send + Sized {
    /// What the application writes through. It offers no commit.
    type Connection: Send;

    /// The connection inside this unit of work.
    fn connection(&mut self) -> &mut Self::Connection;

    /// Applies claims and takeovers by the rules of [`Action`](super::Action), with one reply each, in order. The
    /// ids are distinct. A committed duplicate raises no error in the transaction. What is applied stays locked
    /// against both modes until the transaction ends.
    ///
    /// The engine commits a claim that has no result only together with its completion, so the store may hold a
    /// lock in its place and write the record at [`commit`](Self::commit).
    fn apply(
        &mut self,
        ops: &[Op],
        rivals: Rivals,
    ) -> impl Future<Output = Result<Vec<Reply>, StoreError>> + Send;

    /// Applies `completion`, an [`Update`](super::Action::Update) that carries the whole head and the result of a
    /// claim made here, and makes the unit's writes stand. The claim holds however long the work took.
    ///
    /// It is `Ok` only if the writes stand, so a transaction that an earlier statement has aborted is an error. A
    /// commit that was sent and not confirmed is [`Uncertain`](super::StoreErrorKind::Uncertain).
    fn commit(self, completion: Option<&Op>) -> impl Future<Output = Result<(), StoreError>> + Send;

    /// Undoes the unit's writes, and frees its locks before it returns.
    fn rollback(self) -> impl Future<Output = Result<(), StoreError>> + Send;
}

/// What to do about a rival transaction that holds a record and has not committed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Rivals {
    /// Answer [`Reply::Locked`] at once.
    Report,
    /// Wait this long at most for it to end, then judge by what it left. A wait that runs out is
    /// [`Reply::Locked`] or an error, never [`Reply::Found`].
    Await(std::time::Duration),
}

/// A database on which the engine can begin transactions of its own.
pub trait Database: Clone + Send + Sync + 'static {
    /// Its transactions.
    type Transaction: Transaction + 'static;

    /// Takes a connection for a new transaction.
    fn begin(&self) -> impl Future<Output = Result<Self::Transaction, StoreError>> + Send;
}
