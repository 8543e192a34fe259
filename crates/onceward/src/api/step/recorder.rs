//! Writes one step's start and end into its operation's record.

use std::time::Duration;

use crate::base::{Error, Refusal};
use crate::format::{Entry, Head, Stored};
use crate::runtime::{ClaimState, Delivery, Earlier, InFlightGuard, Progress};
use crate::store::{Bytes, Op, Reply, StoreError};

const MAX_NAME_LENGTH: usize = 255;
/// Each write carries the whole journal, so it is kept short.
const MAX_STEPS: usize = 1000;
const MAX_JOURNAL_BYTES: usize = 1 << 20;
const ENDED: &str = "its operation has ended";

/// The only one that runs a step of this name in its attempt.
pub(super) struct Recorder<'a> {
    claim: &'a ClaimState,
    name: &'a str,
}

impl<'a> Recorder<'a> {
    /// Takes the name for this attempt.
    pub(super) fn new(claim: &'a ClaimState, name: &'a str) -> Result<Self, Error> {
        let mut progress = claim.progress.lock();
        let problem = if name.is_empty() || name.len() > MAX_NAME_LENGTH {
            "a step's name has 1 to 255 bytes"
        } else if progress.is_closed() {
            ENDED
        } else if !progress.steps().names.insert(name.into()) {
            "this attempt has used the name already; give each step a name of its own, such as \"pay-{seller}\""
        } else {
            return Ok(Self { claim, name });
        };
        Err(invalid(name, problem))
    }

    /// What earlier attempts left of the step.
    pub(super) fn earlier(&self) -> Result<Earlier, Error> {
        let progress = self.claim.progress.lock();
        let (earlier, count) = progress.earlier(self.name)?;
        if matches!(earlier, Earlier::Nothing)
            && (count >= MAX_STEPS || progress.head().len() > self.max_journal_bytes())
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
        self.claim.progress.lock().note(&Entry::Cleared { name: self.name, attempt });
    }

    pub(super) fn read(&self, sealed: &Bytes) -> Result<Stored, Error> {
        Ok(self.claim.operation.engine.0.sealer.open(&self.claim.id, self.name, sealed)?)
    }

    /// The step may run only if the store has this, which also proves that the record is still the holder's.
    pub(super) async fn started(&self, blocks_retries: bool) -> Result<(), Error> {
        let op = {
            let mut progress = self.claim.progress.lock();
            // Checked again under the lock that notes the start, or the ending could free the key without it.
            if progress.is_closed() {
                return Err(invalid(self.name, ENDED));
            }
            // With no lease to renew, a rival's takeover would not see this write.
            if self.claim.lease.is_over() {
                return Err(Refusal::InProgress.into());
            }
            let run = Head::decode(progress.head())?.run(blocks_retries);
            self.note(&mut progress, &Entry::Started { name: self.name, run })
        };
        let mut start_guard = StartGuard(Some(self));
        match self.deliver(op).await {
            Some(Reply::Applied) => {
                start_guard.0 = None;
                Ok(())
            }
            Some(_) => {
                self.claim.lease.end();
                Err(Refusal::InProgress.into())
            }
            None => {
                Err(Refusal::Store(StoreError::uncertain("the step's start could not be recorded in time"))
                    .into())
            }
        }
    }

    pub(super) async fn finished(&self, stored: &Stored) {
        let room = self.max_journal_bytes().saturating_sub(self.claim.progress.lock().head().len());
        let omitted = Stored::Omitted(Bytes::new());
        let stored = if stored.bytes().len() <= room { stored } else { &omitted };
        let sealed = self.claim.operation.engine.0.sealer.seal(&self.claim.id, self.name, stored);
        self.write(Entry::Finished { name: self.name, result: &sealed }).await;
    }

    pub(super) async fn failed(&self) {
        self.write(Entry::Cleared { name: self.name, attempt: self.claim.number }).await;
    }

    fn max_journal_bytes(&self) -> usize {
        MAX_JOURNAL_BYTES.min(self.claim.operation.engine.0.max_result_bytes)
    }

    async fn write(&self, entry: Entry<'_>) {
        let op = self.note(&mut self.claim.progress.lock(), &entry);
        self.deliver(op).await;
    }

    fn note(&self, progress: &mut Progress, entry: &Entry<'_>) -> Op {
        let settings = self.claim.operation.settings();
        // A step that outlived its operation or its timeout must not bring the lease back.
        let lease =
            if progress.is_closed() || self.claim.lease.is_over() { Duration::ZERO } else { settings.lease };
        self.claim.update(progress.note(entry), None, lease, settings.unknown_ttl())
    }

    async fn deliver(&self, op: Op) -> Option<Reply> {
        Delivery::new(InFlightGuard::add(&self.claim.operation.engine), op).send(|_| {}).await
    }
}

fn invalid(name: &str, problem: &str) -> Error {
    Refusal::Invalid(format!("step {name:.255?}: {problem}")).into()
}

/// Notes that a step did not run after all, if its start fails or is cancelled.
struct StartGuard<'a>(Option<&'a Recorder<'a>>);

impl Drop for StartGuard<'_> {
    fn drop(&mut self) {
        if let Some(recorder) = self.0 {
            recorder.clear(recorder.claim.number);
        }
    }
}
