//! A batch of operations and the replies that they have so far. The dialects answer it over several rounds.

use onceward::Timestamp;
use onceward::store::{Effect, Op, Record, Reply, Stamp};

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

    /// The replies so far, in the order of the operations.
    #[cfg(feature = "postgres")]
    pub(crate) fn answered(&self) -> impl Iterator<Item = (usize, &Op, &Reply)> {
        self.ops
            .iter()
            .zip(&self.replies)
            .enumerate()
            .filter_map(|(at, (op, reply))| Some((at, op, reply.as_ref()?)))
    }

    pub(crate) fn is_answered(&self) -> bool {
        self.replies.iter().all(Option::is_some)
    }

    pub(crate) fn answer(&mut self, at: usize, reply: Reply) {
        self.replies[at] = Some(reply);
    }

    #[cfg(any(feature = "sqlite", feature = "mysql"))]
    pub(crate) fn answer_pending(&mut self, reply: Reply) {
        self.replies.iter_mut().for_each(|slot| _ = slot.get_or_insert_with(|| reply.clone()));
    }

    /// Answers the operation if it writes nothing to this record, and otherwise returns what it would write.
    pub(crate) fn evaluate(
        &mut self,
        at: usize,
        stored: Option<&Record>,
        now: Timestamp,
    ) -> Option<Effect<'a>> {
        let stamp = stored.map(|record| Stamp { version: record.version(), expires_at: record.expires_at });
        match self.ops[at].action.effect(stamp, now) {
            Effect::Show => self.answer(at, stored.cloned().map_or(Reply::Absent, Reply::Found)),
            Effect::Answer(reply) => self.answer(at, reply),
            write => return Some(write),
        }
        None
    }

    /// Whether any operation has written.
    pub(crate) fn has_written(&self) -> bool {
        self.replies.contains(&Some(Reply::Applied))
    }

    /// Returns the replies. An operation that still has none lost every try to another transaction.
    pub(crate) fn finish(self) -> Vec<Reply> {
        self.replies.into_iter().map(|reply| reply.unwrap_or(Reply::Locked)).collect()
    }
}
