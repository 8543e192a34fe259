//! Small values that the instances of a namespace share through the store.

use std::time::Duration;

use crate::base::Timestamp;
use crate::runtime::{Engine, STORE_TIMEOUT, with_timeout};
use crate::store::{Action, Bytes, FOREVER, Op, Reply, StoreError, Write};

/// Each lost race is another instance's success, and those soon agree.
const MAX_TRIES: usize = 16;

impl Engine {
    /// Shows the note of this name to `change`, with the time. If that gives a value, which may not be empty, and how
    /// long to keep it, the note is replaced. It is asked again if the note has changed meanwhile.
    pub async fn update_note(
        &self,
        name: &str,
        mut change: impl FnMut(Option<&[u8]>, Timestamp) -> Option<(Bytes, Duration)>,
    ) -> Result<(), StoreError> {
        let id = self.0.namespace.note_id(name);
        let send = async |action| with_timeout(STORE_TIMEOUT, self.0.batcher.send(&Op { id, action })).await;
        for _ in 0..MAX_TRIES {
            let found = match send(Action::Read).await? {
                Reply::Found(record) => Some(record),
                Reply::Absent => None,
                _ => continue,
            };
            if found.is_none() || !self.0.monitor.is_verified_for_claims() {
                with_timeout(STORE_TIMEOUT, self.0.monitor.rule_out_loss()).await?;
            }
            let stored = found.as_ref().and_then(|record| record.result.as_deref());
            let Some((value, keep)) = change(stored, self.0.clock.now()) else { return Ok(()) };
            let write = Write::done(Bytes::new(), value, keep.clamp(Duration::from_millis(1), FOREVER));
            let action = match found {
                Some(record) => Action::TakeOver(record.version(), write),
                None => Action::Claim(write),
            };
            match send(action).await? {
                Reply::Applied => return Ok(()),
                Reply::Full => return Err(StoreError::not_applied("it is full")),
                _ => {}
            }
        }
        Err(StoreError::not_applied("a note that instances share keeps changing"))
    }
}
