//! One batch: which queued operations go into it, and who gets which reply.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;

use hashbrown::HashMap;
use hashbrown::hash_map::Entry;
use tokio::sync::oneshot;

use crate::base::Timestamp;
use crate::store::{Action, Op, RecordId, Reply, StoreError};

pub(super) type Answer = oneshot::Sender<Result<Reply, StoreError>>;

pub(super) struct Job {
    pub(super) op: Op,
    pub(super) answer: Answer,
    /// Whether it gets a batch of its own.
    pub(super) is_alone: bool,
    /// Set by whichever comes first: the batch that sends the job, or the caller who withdraws it.
    pub(super) is_taken: Option<Arc<AtomicBool>>,
}

#[derive(Default)]
pub(super) struct Batch {
    pub(super) ops: Vec<Op>,
    pub(super) bytes: usize,
    /// Whether its one operation goes alone.
    pub(super) is_alone: bool,
    answers: Vec<Answer>,
    /// Duplicates that share the reply of the operation at this index, so that a storm on one key costs one row.
    followers: Vec<(usize, Answer)>,
    index: HashMap<RecordId, usize>,
}

impl Batch {
    /// Takes jobs from the front of `queue` while there is room. One that can't share with another for the same
    /// record stays for the next batch.
    pub(super) fn fill(&mut self, queue: &mut VecDeque<Job>, max_ops: usize, max_bytes: usize) {
        let mut deferred = Vec::new();
        while !self.is_alone && self.ops.len() < max_ops && self.bytes < max_bytes && deferred.len() < max_ops
        {
            let Some(job) = queue.pop_front() else { break };
            if job.answer.is_closed() {
                continue;
            }
            if job.is_alone && !self.ops.is_empty() {
                queue.push_front(job);
                break;
            }
            match self.index.entry(job.op.id) {
                Entry::Vacant(_)
                    if job.is_taken.as_ref().is_some_and(|is_taken| is_taken.swap(true, SeqCst)) => {}
                Entry::Vacant(vacant) => {
                    self.is_alone = job.is_alone;
                    vacant.insert(self.ops.len());
                    self.bytes += job.op.action.write().map_or(0, |write| write.size());
                    self.ops.push(job.op);
                    self.answers.push(job.answer);
                }
                Entry::Occupied(leader) => match (&self.ops[*leader.get()].action, &job.op.action) {
                    (Action::Claim(_), Action::Claim(_)) | (Action::Read, Action::Read) => {
                        self.followers.push((*leader.get(), job.answer));
                    }
                    _ => deferred.push(job),
                },
            }
        }
        deferred.into_iter().rev().for_each(|job| queue.push_front(job));
    }

    /// How many of its operations can be answered with a record.
    pub(super) fn claims(&self) -> usize {
        self.ops.iter().filter(|op| matches!(op.action, Action::Claim(_) | Action::Read)).count()
    }

    /// Hands out the store's replies, one for each operation, and leaves the batch empty.
    pub(super) fn answer(&mut self, outcome: Result<Vec<Reply>, StoreError>) {
        for (leader, answer) in self.followers.drain(..) {
            let _ = answer.send(match &outcome {
                Ok(replies) => Ok(match (&replies[leader], &self.ops[leader].action) {
                    // Only the distance between a running record's times is ever used.
                    (Reply::Applied, Action::Claim(write)) => Reply::Found(write.record(Timestamp(0))),
                    (reply, _) => reply.clone(),
                }),
                Err(error) => Err(StoreError::not_applied(error)),
            });
        }
        let answers = self.answers.drain(..);
        match outcome {
            Ok(replies) => answers.zip(replies).for_each(|(answer, reply)| drop(answer.send(Ok(reply)))),
            Err(error) => answers.for_each(|answer| drop(answer.send(Err(error.clone())))),
        }
        self.ops.clear();
        self.index.clear();
        (self.bytes, self.is_alone) = (0, false);
    }
}
