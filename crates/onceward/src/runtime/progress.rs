//! What an attempt knows of its steps, and of the attempts before it.

use hashbrown::HashSet;

use crate::base::Unreadable;
use crate::format::{Entry, Head, Journal, OpenRuns, StepState};
use crate::store::Bytes;

/// The record's head as the holder has extended it, which may be ahead of the store.
pub(crate) struct Progress {
    head: Bytes,
    /// Whether an earlier attempt may have written to the journal.
    inherited: bool,
    grew: bool,
    closed: bool,
    /// There from the first step on.
    steps: Option<Box<Steps>>,
}

/// The steps that this attempt has come to.
#[derive(Default)]
pub(crate) struct Steps {
    pub(crate) names: HashSet<String>,
    /// Whether one has run and failed.
    pub(crate) any_failed: bool,
    /// Whether an undeclared error has left one unknown.
    pub(crate) any_undeclared: bool,
}

/// What the journal means for the attempt's ending.
#[derive(Default)]
pub(crate) struct Summary {
    /// A step has had, or may have had, an effect.
    pub(crate) any_step: bool,
    /// A step that this attempt came to has no outcome.
    pub(crate) step_unknown: bool,
    pub(crate) step_failed: bool,
    /// An undeclared error has left a step unknown.
    pub(crate) undeclared: bool,
    /// An earlier attempt, or a step of one, has no outcome.
    pub(crate) earlier_doubt: bool,
}

pub(crate) enum Earlier {
    Nothing,
    Open(OpenRuns),
    Finished(Bytes),
}

impl Progress {
    pub(crate) fn new(head: Bytes, inherited: bool) -> Self {
        Self { head, inherited, grew: false, closed: false, steps: None }
    }

    /// Ends the attempt: no step starts after this.
    pub(crate) fn close(&mut self) -> Summary {
        self.closed = true;
        if !self.inherited && self.steps.is_none() {
            return Summary::default();
        }
        let Ok((head, journal)) = self.decode() else {
            return Summary { any_step: true, earlier_doubt: true, ..Summary::default() };
        };
        let steps = self.steps.as_deref();
        let was_reached = |name| steps.is_some_and(|steps| steps.names.contains::<str>(name));
        Summary {
            any_step: journal.step_count() > 0,
            step_unknown: journal
                .steps()
                .any(|(name, state)| matches!(state, StepState::Open(_)) && was_reached(name)),
            step_failed: steps.is_some_and(|steps| steps.any_failed),
            undeclared: steps.is_some_and(|steps| steps.any_undeclared),
            earlier_doubt: journal
                .attempts
                .iter()
                .chain(journal.open_steps())
                .any(|run| run.attempt != head.attempt),
        }
    }

    pub(crate) fn is_closed(&self) -> bool {
        self.closed
    }

    pub(crate) fn head(&self) -> &Bytes {
        &self.head
    }

    /// The head if it grew, for the ending to carry in case an earlier write was lost.
    pub(crate) fn grown_head(&self) -> Bytes {
        if self.grew { self.head.clone() } else { Bytes::new() }
    }

    pub(crate) fn steps(&mut self) -> &mut Steps {
        self.steps.get_or_insert_default()
    }

    /// What earlier attempts left of this step, and how many steps there are.
    pub(crate) fn earlier(&self, name: &str) -> Result<(Earlier, usize), Unreadable> {
        let (_, journal) = self.decode()?;
        let earlier = match journal.step(name) {
            None => Earlier::Nothing,
            Some(StepState::Open(runs)) => Earlier::Open(runs.clone()),
            Some(StepState::Finished(result)) => Earlier::Finished(self.head.slice_ref(result)),
        };
        Ok((earlier, journal.step_count()))
    }

    /// Adds to the journal, and gives the head to write.
    pub(crate) fn note(&mut self, entry: &Entry<'_>) -> Bytes {
        let mut head = self.head.to_vec();
        entry.append_to(&mut head);
        (self.head, self.grew) = (head.into(), true);
        self.head.clone()
    }

    fn decode(&self) -> Result<(Head<'_>, Journal<'_>), Unreadable> {
        let head = Head::decode(&self.head)?;
        Ok((head, Journal::of(&head)?))
    }
}
