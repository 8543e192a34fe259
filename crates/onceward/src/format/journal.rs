//! The log of an operation's steps and doubts, which grows at the end of its record's head.
//!
//! Steps live inside their operation's record, so they expire with it and only its holder can write them. An entry
//! with the name [`OPERATION`] is about the operation itself.

use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

use super::head::{self, Head, Run};
use crate::base::Unreadable;

/// No step has this name.
pub(crate) const OPERATION: &str = "";
/// A recover hook is asked about each open run, so their number is bounded.
const MAX_OPEN_RUNS: usize = 8;

/// One event of the step with the given name. Format 1 has the first three.
#[derive(Serialize, Deserialize)]
pub(crate) enum Entry<'a> {
    /// It is about to run.
    Started { name: &'a str, run: Run },
    /// It ended with this sealed result.
    Finished {
        name: &'a str,
        #[serde(with = "serde_bytes")]
        result: &'a [u8],
    },
    /// None of its runs had an effect.
    Failed { name: &'a str },
    /// Its run in this attempt had no effect. That says nothing about its other runs.
    Cleared { name: &'a str, attempt: u32 },
    /// Why the outcome is unknown.
    Explained(Cause),
}

/// The runs that have no outcome, oldest first.
pub(crate) type OpenRuns = SmallVec<[Run; 1]>;

/// What a holder knew when it left its key unknown.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Cause {
    /// Whether it was an error with no verdict, under `on_error = "hold"`.
    pub(crate) undeclared: bool,
    /// The application's HTTP or gRPC status.
    pub(crate) status: Option<u16>,
}

impl Entry<'_> {
    pub(crate) fn append_to(&self, journal: &mut Vec<u8>) {
        head::append(self, journal);
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum StepState<'a> {
    Open(OpenRuns),
    Finished(&'a [u8]),
}

/// What the entries add up to.
#[derive(Debug, Default)]
pub(crate) struct Journal<'a> {
    /// The steps that had, or may have had, an effect, in the order that they started.
    steps: hashlink::LinkedHashMap<&'a str, StepState<'a>>,
    /// The attempts that may have had an effect. The head's own is one of them until an entry clears it.
    pub(crate) attempts: OpenRuns,
    pub(crate) cause: Cause,
}

impl<'a> Journal<'a> {
    pub(crate) fn of(head: &Head<'a>) -> Result<Self, Unreadable> {
        let (mut journal, mut stored, mut is_open) = (Self::default(), head.journal, true);
        while !stored.is_empty() {
            let entry;
            (entry, stored) = postcard::take_from_bytes(stored)?;
            match entry {
                Entry::Started { name: OPERATION, run } => open(&mut journal.attempts, run),
                Entry::Failed { name: OPERATION } => (journal.attempts, is_open) = (OpenRuns::new(), false),
                Entry::Cleared { name: OPERATION, attempt } => is_open &= attempt != head.attempt,
                Entry::Explained(cause) => journal.cause = cause,
                Entry::Started { name, run } => match journal.steps.get_mut(name) {
                    Some(StepState::Open(runs)) => open(runs, run),
                    _ => drop(journal.steps.replace(name, StepState::Open([run].into()))),
                },
                Entry::Finished { name, result } => {
                    drop(journal.steps.replace(name, StepState::Finished(result)))
                }
                Entry::Failed { name } => drop(journal.steps.remove(name)),
                Entry::Cleared { name, attempt } => journal.clear(name, attempt),
            }
        }
        if is_open {
            open(&mut journal.attempts, head.run(false));
        }
        Ok(journal)
    }

    /// The fewest entries that carry all this over to the next attempt.
    pub(crate) fn encode(&self) -> Vec<u8> {
        let mut out = Vec::new();
        for &run in &self.attempts {
            Entry::Started { name: OPERATION, run }.append_to(&mut out);
        }
        for (name, state) in self.steps() {
            match state {
                StepState::Finished(result) => Entry::Finished { name, result }.append_to(&mut out),
                StepState::Open(runs) => {
                    runs.iter().for_each(|&run| Entry::Started { name, run }.append_to(&mut out))
                }
            }
        }
        if self.cause != Cause::default() && (!self.attempts.is_empty() || self.open_steps().next().is_some())
        {
            Entry::Explained(self.cause).append_to(&mut out);
        }
        out
    }

    pub(crate) fn steps(&self) -> impl Iterator<Item = (&'a str, &StepState<'a>)> {
        self.steps.iter().map(|(name, state)| (*name, state))
    }

    pub(crate) fn step(&self, name: &str) -> Option<&StepState<'a>> {
        self.steps.get(name)
    }

    pub(crate) fn step_count(&self) -> usize {
        self.steps.len()
    }

    /// The runs of steps that have no outcome.
    pub(crate) fn open_steps(&self) -> impl Iterator<Item = &Run> {
        self.steps.values().flat_map(|state| match state {
            StepState::Open(runs) => &runs[..],
            StepState::Finished(_) => &[],
        })
    }

    fn clear(&mut self, name: &str, attempt: u32) {
        if let Some(StepState::Open(runs)) = self.steps.get_mut(name) {
            runs.retain(|run| run.attempt != attempt);
            if runs.is_empty() {
                self.steps.remove(name);
            }
        }
    }
}

fn open(runs: &mut OpenRuns, run: Run) {
    if runs.len() == MAX_OPEN_RUNS {
        let oldest = runs.remove(0);
        runs[0] = Run {
            blocks_retries: oldest.blocks_retries || runs[0].blocks_retries,
            attempt: Run::UNLISTED,
            ..runs[0]
        };
    }
    runs.push(run);
}
