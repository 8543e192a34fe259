//! What an attempt knows of its steps.

use crate::record::{Entry, Head, Journal, StepRun, StepState, Unreadable};
use crate::store::Bytes;

/// The record's head as the holder has extended it, which may be ahead of the store.
pub(crate) struct Progress {
    head: Bytes,
    /// Whether an earlier attempt may have written to the journal.
    inherited: bool,
    grew: bool,
    closed: bool,
    /// The steps whose futures are alive.
    pub(super) running: Vec<String>,
    /// The steps that this attempt started or met, and whose outcome it does not know.
    pub(super) unknown: Vec<String>,
}

/// What the steps mean for their operation's ending.
pub(crate) struct Summary {
    pub(crate) head: Bytes,
    /// The head if it grew, for the ending to carry in case an earlier write was lost.
    pub(crate) unsent_head: Bytes,
    pub(crate) any_effect: bool,
    pub(crate) any_unknown: bool,
}

pub(super) enum Earlier {
    Nothing,
    Open(StepRun),
    Finished(Bytes),
}

impl Progress {
    pub(crate) fn new(head: Bytes, inherited: bool) -> Self {
        Self { head, inherited, grew: false, closed: false, running: Vec::new(), unknown: Vec::new() }
    }

    /// Ends the attempt: no step starts after this.
    pub(crate) fn close(&mut self) -> Summary {
        self.closed = true;
        Summary {
            head: self.head.clone(),
            unsent_head: if self.grew { self.head.clone() } else { Bytes::new() },
            any_effect: (self.inherited || self.grew)
                && self.journal().map_or(true, |journal| journal.len() > 0),
            any_unknown: !self.unknown.is_empty(),
        }
    }

    pub(super) fn is_closed(&self) -> bool {
        self.closed
    }

    pub(super) fn head(&self) -> &Bytes {
        &self.head
    }

    pub(super) fn journal(&self) -> Result<Journal<'_>, Unreadable> {
        Journal::decode(Head::decode(&self.head)?.journal)
    }

    pub(super) fn earlier(&self, name: &str) -> Result<Earlier, Unreadable> {
        Ok(match self.journal()?.step(name) {
            None => Earlier::Nothing,
            Some(StepState::Open(run)) => Earlier::Open(run),
            Some(StepState::Finished(result)) => Earlier::Finished(self.head.slice_ref(result)),
        })
    }

    /// Adds to the journal, and gives the head to write.
    pub(super) fn note(&mut self, entry: &Entry<'_>) -> Bytes {
        let mut head = self.head.to_vec();
        entry.append_to(&mut head);
        (self.head, self.grew) = (head.into(), true);
        match *entry {
            Entry::Started { name, .. } => self.doubt(name),
            Entry::Finished { name, .. } | Entry::Failed { name } => self.unknown.retain(|open| open != name),
        }
        self.head.clone()
    }

    pub(super) fn doubt(&mut self, name: &str) {
        if !self.unknown.iter().any(|open| open == name) {
            self.unknown.push(name.into());
        }
    }
}
