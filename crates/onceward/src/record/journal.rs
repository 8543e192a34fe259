//! The log of an operation's steps, which grows at the end of its record's head.
//!
//! Steps live inside their operation's record, so they expire with it and only its holder can write them.

use serde::{Deserialize, Serialize};

use super::{Unreadable, head};

/// One event of the step with the given name.
#[derive(Serialize, Deserialize)]
pub(crate) enum Entry<'a> {
    /// It is about to run.
    Started { name: &'a str, run: StepRun },
    /// It ended with this sealed result.
    Finished {
        name: &'a str,
        #[serde(with = "serde_bytes")]
        result: &'a [u8],
    },
    /// It had no effect.
    Failed { name: &'a str },
}

/// One run of a step.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct StepRun {
    /// Whether nothing may run again if no other entry follows.
    pub(crate) held: bool,
    /// [`Head::attempt`](super::Head::attempt) at the time, for the step's recover hook.
    pub(crate) attempt: u32,
    /// [`Head::claimed_after`](super::Head::claimed_after) at the time.
    pub(crate) claimed_after: u64,
}

impl Entry<'_> {
    pub(crate) fn append_to(&self, journal: &mut Vec<u8>) {
        head::append(self, journal);
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum StepState<'a> {
    Open(StepRun),
    Finished(&'a [u8]),
}

/// The steps that had, or may have had, an effect, in the order that they started.
#[derive(Debug, Default)]
pub(crate) struct Journal<'a>(hashlink::LinkedHashMap<&'a str, StepState<'a>>);

impl<'a> Journal<'a> {
    pub(crate) fn decode(mut stored: &'a [u8]) -> Result<Self, Unreadable> {
        let mut journal = Self::default();
        while !stored.is_empty() {
            let entry;
            (entry, stored) = postcard::take_from_bytes(stored)?;
            match entry {
                Entry::Started { name, run } => journal.0.replace(name, StepState::Open(run)),
                Entry::Finished { name, result } => journal.0.replace(name, StepState::Finished(result)),
                Entry::Failed { name } => journal.0.remove(name),
            };
        }
        Ok(journal)
    }

    pub(crate) fn steps(&self) -> impl Iterator<Item = (&'a str, StepState<'a>)> {
        self.0.iter().map(|(name, state)| (*name, *state))
    }

    pub(crate) fn step(&self, name: &str) -> Option<StepState<'a>> {
        self.0.get(name).copied()
    }

    pub(crate) fn len(&self) -> usize {
        self.0.len()
    }

    /// Whether a step's outcome is unknown and must be settled before anything runs.
    pub(crate) fn is_held(&self) -> bool {
        self.0.values().any(|state| matches!(state, StepState::Open(run) if run.held))
    }
}
