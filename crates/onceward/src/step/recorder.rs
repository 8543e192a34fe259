//! Writes one step's start and end into its operation's record.

use std::time::Duration;

use super::progress::{Earlier, Progress};
use crate::attempt::Held;
use crate::engine::{Busy, Delivery};
use crate::raw::Stored;
use crate::record::{Entry, Head, StepRun};
use crate::store::{Bytes, Op, Reply, StoreError};
use crate::{Error, Refusal};

const LONGEST_NAME: usize = 255;
/// Each write carries the whole journal, so it is kept short.
const MOST_STEPS: usize = 1000;
const MOST_JOURNAL_BYTES: usize = 1 << 20;
const ENDED: &str = "its operation has ended";

/// The only one that runs a step of this name in its attempt, while it lives.
pub(super) struct Recorder<'a> {
    held: &'a Held,
    name: &'a str,
    /// Whether an earlier run of it has no outcome.
    was_open: bool,
}

impl<'a> Recorder<'a> {
    pub(super) fn open(held: &'a Held, name: &'a str) -> Result<(Self, Earlier), Error> {
        let invalid = |problem| Err(invalid(name, problem));
        let mut progress = held.progress.lock();
        if name.is_empty() || name.len() > LONGEST_NAME {
            return invalid("a step's name has 1 to 255 bytes");
        }
        if progress.is_closed() {
            return invalid(ENDED);
        }
        if progress.running.iter().any(|running| running == name) {
            return invalid("it is running already; give each step a name of its own");
        }
        let earlier = progress.earlier(name)?;
        let is_full = progress.journal()?.len() >= MOST_STEPS || progress.head().len() > MOST_JOURNAL_BYTES;
        if is_full && matches!(earlier, Earlier::Nothing) {
            return invalid("an operation has 1,000 steps and 1 MiB of their results at most");
        }
        progress.running.push(name.into());
        let was_open = matches!(earlier, Earlier::Open(_));
        if was_open {
            progress.doubt(name);
        }
        Ok((Self { held, name, was_open }, earlier))
    }

    pub(super) fn read(&self, sealed: &Bytes) -> Result<Stored, Error> {
        Ok(self.held.operation.engine.0.sealer.open(&self.held.id, self.name, sealed)?)
    }

    /// The step may run only if the store has this, which also proves that the record is still the holder's.
    pub(super) async fn started(&self, held: bool) -> Result<(), Error> {
        let op = {
            let mut progress = self.held.progress.lock();
            // Checked again under the lock that notes the start, or the ending could free the key without it.
            if progress.is_closed() {
                return Err(invalid(self.name, ENDED));
            }
            let Head { attempt, claimed_after, .. } = Head::decode(progress.head())?;
            let run = StepRun { held, attempt, claimed_after };
            self.note(&mut progress, &Entry::Started { name: self.name, run })
        };
        let mut unstarted = Unstarted((!self.was_open).then_some(self));
        match self.deliver(op).await {
            Some(Reply::Applied) => {
                unstarted.0 = None;
                Ok(())
            }
            Some(_) => Err(Refusal::InProgress.into()),
            None => {
                Err(Refusal::Store(StoreError::uncertain("the step's start could not be recorded in time"))
                    .into())
            }
        }
    }

    pub(super) async fn finished(&self, stored: &Stored) {
        let room = MOST_JOURNAL_BYTES.saturating_sub(self.held.progress.lock().head().len());
        let omitted = Stored::Omitted(Bytes::new());
        let stored = if stored.bytes().len() <= room { stored } else { &omitted };
        let sealed = self.held.operation.engine.0.sealer.seal(&self.held.id, self.name, stored);
        self.write(Entry::Finished { name: self.name, result: &sealed }).await;
    }

    pub(super) async fn failed(&self, stays_open: bool) {
        if stays_open && self.was_open {
            self.held.progress.lock().unknown.retain(|open| open != self.name);
        } else {
            self.write(Entry::Failed { name: self.name }).await;
        }
    }

    async fn write(&self, entry: Entry<'_>) {
        let op = self.note(&mut self.held.progress.lock(), &entry);
        self.deliver(op).await;
    }

    fn note(&self, progress: &mut Progress, entry: &Entry<'_>) -> Op {
        let settings = self.held.operation.settings();
        // A step that outlived its operation must not bring the lease back.
        let lease = if progress.is_closed() { Duration::ZERO } else { settings.lease };
        self.held.update(progress.note(entry), None, lease, settings.unknown_ttl())
    }

    async fn deliver(&self, op: Op) -> Option<Reply> {
        Delivery::new(Busy::follow_up(&self.held.operation.engine), op).attend(|_| {}).await
    }
}

fn invalid(name: &str, problem: &str) -> Error {
    Refusal::Invalid(format!("step {name:.255?}: {problem}")).into()
}

impl Drop for Recorder<'_> {
    fn drop(&mut self) {
        self.held.progress.lock().running.retain(|running| running != self.name);
    }
}

/// Notes that a step did not run after all, if its start fails or is cancelled. The next write carries the note.
struct Unstarted<'a>(Option<&'a Recorder<'a>>);

impl Drop for Unstarted<'_> {
    fn drop(&mut self) {
        if let Some(Recorder { held, name, .. }) = self.0 {
            held.progress.lock().note(&Entry::Failed { name });
        }
    }
}
