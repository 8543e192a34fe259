//! A batch that is answered over several steps.

use onceward::Timestamp;
use onceward::store::{Effect, Op, Record, Reply};

use crate::row;

/// Operations, and the replies that they have so far.
#[allow(unreachable_pub, reason = "the sealed half of `Dialect` names it")]
pub struct Batch<'a> {
    ops: &'a [Op],
    replies: Vec<Option<Reply>>,
}

impl<'a> Batch<'a> {
    pub(crate) fn new(ops: &'a [Op]) -> Self {
        Self { ops, replies: vec![None; ops.len()] }
    }

    /// The operations with no reply and their positions, by id. Batches that lock in this order can't deadlock.
    pub(crate) fn pending(&self) -> Vec<(usize, &'a Op)> {
        let mut pending: Vec<_> =
            self.ops.iter().enumerate().filter(|(at, _)| self.replies[*at].is_none()).collect();
        pending.sort_unstable_by_key(|(_, op)| &op.id);
        pending
    }

    #[cfg(feature = "mysql")]
    pub(crate) fn id(&self, at: usize) -> onceward::store::RecordId {
        self.ops[at].id
    }

    /// The records that were found with no result, and the positions of their operations.
    #[cfg(feature = "postgres")]
    pub(crate) fn unfinished(&self) -> Vec<(usize, onceward::store::RecordId, onceward::store::Version)> {
        let unfinished = |(at, reply): (usize, &Option<Reply>)| match reply {
            Some(Reply::Found(record)) if record.result.is_none() => {
                Some((at, self.ops[at].id, record.version()))
            }
            _ => None,
        };
        self.replies.iter().enumerate().filter_map(unfinished).collect()
    }

    pub(crate) fn is_answered(&self) -> bool {
        self.replies.iter().all(Option::is_some)
    }

    pub(crate) fn answer(&mut self, at: usize, reply: Reply) {
        self.replies[at] = Some(reply);
    }

    /// Answers an operation that writes nothing to this record. Otherwise it gives what is to be written.
    pub(crate) fn judge(&mut self, at: usize, stored: Option<&Record>, now: Timestamp) -> Option<Effect<'a>> {
        match self.ops[at].action.effect(stored.map(row::stamp), now) {
            Effect::Show => self.answer(at, stored.cloned().map_or(Reply::Absent, Reply::Found)),
            Effect::Answer(reply) => self.answer(at, reply),
            write => return Some(write),
        }
        None
    }

    /// The error of a leased batch. It has no transaction to restart, and what earlier steps wrote stands.
    #[cfg(any(feature = "postgres", feature = "mysql"))]
    pub(crate) fn failed(&self, error: onceward::store::StoreError) -> onceward::store::StoreError {
        use onceward::store::{StoreError, StoreErrorKind};
        match error.kind() {
            _ if self.replies.contains(&Some(Reply::Applied)) => StoreError::uncertain(error),
            StoreErrorKind::Restart => StoreError::not_applied(error),
            _ => error,
        }
    }

    /// The replies. What still has none lost every try to another transaction.
    pub(crate) fn finish(self) -> Vec<Reply> {
        self.replies.into_iter().map(|reply| reply.unwrap_or(Reply::Locked)).collect()
    }
}
