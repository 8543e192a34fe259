//! Writes one step's start and end into its operation's record.

use std::time::Duration;

use super::progress::{Earlier, Progress};
use crate::attempt::Held;
use crate::engine::{Busy, Delivery};
use crate::raw::Stored;
use crate::record::{Entry, Head};
use crate::store::{Bytes, Op, Reply, StoreError};
use crate::{Error, Refusal};

const LONGEST_NAME: usize = 255;
/// Each write carries the whole journal, so it is kept short.
const MOST_STEPS: usize = 1000;
const MOST_JOURNAL_BYTES: usize = 1 << 20;
const ENDED: &str = "its operation has ended";

/// The only one that runs a step of this name in its attempt.
pub(super) struct Recorder<'a> {
    held: &'a Held,
    name: &'a str,
}

impl<'a> Recorder<'a> {
    /// Takes the name for this attempt.
    pub(super) fn new(held: &'a Held, name: &'a str) -> Result<Self, Error> {
        let mut progress = held.progress.lock();
        let problem = if name.is_empty() || name.len() > LONGEST_NAME {
            "a step's name has 1 to 255 bytes"
        } else if progress.is_closed() {
            ENDED
        } else if !progress.steps().names.insert(name.into()) {
            "this attempt has used the name already; give each step a name of its own, such as \"pay-{seller}\""
        } else {
            return Ok(Self { held, name });
        };
        Err(invalid(name, problem))
    }

    /// What earlier attempts left of the step.
    pub(super) fn earlier(&self) -> Result<Earlier, Error> {
        let progress = self.held.progress.lock();
        let (earlier, count) = progress.earlier(self.name)?;
        if matches!(earlier, Earlier::Nothing)
            && (count >= MOST_STEPS || progress.head().len() > MOST_JOURNAL_BYTES)
        {
            return Err(invalid(
                self.name,
                "an operation has 1,000 steps and 1 MiB of their results at most",
            ));
        }
        Ok(earlier)
    }

    /// Notes that the step's run in this attempt had no effect. The next write carries the note.
    pub(super) fn clear(&self, attempt: u32) {
        self.held.progress.lock().note(&Entry::Cleared { name: self.name, attempt });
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
            // With no lease to renew, a rival's takeover would not see this write.
            if self.held.lease.is_over() {
                return Err(Refusal::InProgress.into());
            }
            let run = Head::decode(progress.head())?.run(held);
            self.note(&mut progress, &Entry::Started { name: self.name, run })
        };
        let mut unstarted = Unstarted(Some(self));
        match self.deliver(op).await {
            Some(Reply::Applied) => {
                unstarted.0 = None;
                Ok(())
            }
            Some(_) => {
                self.held.lease.end();
                Err(Refusal::InProgress.into())
            }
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

    pub(super) async fn failed(&self) {
        self.write(Entry::Cleared { name: self.name, attempt: self.held.number }).await;
    }

    async fn write(&self, entry: Entry<'_>) {
        let op = self.note(&mut self.held.progress.lock(), &entry);
        self.deliver(op).await;
    }

    fn note(&self, progress: &mut Progress, entry: &Entry<'_>) -> Op {
        let settings = self.held.operation.settings();
        // A step that outlived its operation or its timeout must not bring the lease back.
        let lease =
            if progress.is_closed() || self.held.lease.is_over() { Duration::ZERO } else { settings.lease };
        self.held.update(progress.note(entry), None, lease, settings.unknown_ttl())
    }

    async fn deliver(&self, op: Op) -> Option<Reply> {
        Delivery::new(Busy::follow_up(&self.held.operation.engine), op).attend(|_| {}).await
    }
}

fn invalid(name: &str, problem: &str) -> Error {
    Refusal::Invalid(format!("step {name:.255?}: {problem}")).into()
}

/// Notes that a step did not run after all, if its start fails or is cancelled.
struct Unstarted<'a>(Option<&'a Recorder<'a>>);

impl Drop for Unstarted<'_> {
    fn drop(&mut self) {
        if let Some(recorder) = self.0 {
            recorder.clear(recorder.held.number);
        }
    }
}
