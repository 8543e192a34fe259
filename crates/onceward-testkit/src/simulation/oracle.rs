//! Checks the engine's promises.
//!
//! The workload reports each run, each effect and each answer that a caller gets. Every check returns the rule that
//! was broken, if any. A *doubt* is a run that ended without showing whether it had its effect.

use onceward::admin::KeyState;
use onceward::store::Bytes;
use onceward::{Clock, Timestamp, Unsettled, Verdict};

use super::scenario::{Call, Key, Kind, OnDoubt, Scenario};
use crate::clock::TokioClock;

const DOUBT_IS_KEPT: &str = "a doubt is never lost";

/// The rule that was broken, if any.
pub(super) type Checked = Result<(), &'static str>;

/// An operation, whose `step` is empty, or a step of it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Site {
    pub(super) key: usize,
    pub(super) step: &'static str,
    pub(super) on_doubt: OnDoubt,
}

/// What a caller was told.
#[derive(Debug)]
pub(super) enum Answer {
    /// A result or a kept error: the receipts of its effects.
    Final(String),
    Failed,
    Mismatch,
    InProgress,
    StoreFailed,
    Unknown,
    Unexpected(#[expect(dead_code, reason = "the history shows it")] String),
}

struct Run {
    site: Site,
    attempt: u32,
    request: usize,
    /// When its call arrived.
    arrived: Timestamp,
    receipt: Option<String>,
    ended: Option<(Verdict, Timestamp)>,
}

impl Run {
    fn ended_unknown(&self) -> bool {
        matches!(self.ended, Some((Verdict::Unknown, _)))
    }
}

#[derive(Clone, Default)]
struct KeyHistory {
    answer: Option<String>,
    first_replay: Option<Timestamp>,
    /// A process died that had served the key, and perhaps had a write left to send.
    had_crash: bool,
}

pub(super) struct Oracle {
    clock: TokioClock,
    keys: Vec<Key>,
    is_fault_free: bool,
    history: Vec<KeyHistory>,
    runs: Vec<Run>,
    /// The attempts that a recover hook has declared not done, and that the provider therefore refuses.
    fences: Vec<(Site, Unsettled)>,
    /// The results that the store took, and when each expires.
    committed: Vec<(Bytes, Timestamp)>,
}

impl Oracle {
    pub(super) fn new(scenario: &Scenario, clock: TokioClock) -> Self {
        Self {
            clock,
            keys: scenario.keys.clone(),
            is_fault_free: scenario.fault_rate == 0,
            history: vec![KeyHistory::default(); scenario.keys.len()],
            runs: Vec::new(),
            fences: Vec::new(),
            committed: Vec::new(),
        }
    }

    pub(super) fn may_start(&self, site: Site, arrived: Timestamp) -> Checked {
        let (ttl, now) = (self.keys[site.key].short_ttl, self.clock.now());
        let replayed = self.history[site.key].first_replay.is_some_and(|replay| replay < arrived);
        require(!replayed || ttl.is_some(), "a key that was replayed does not run again")?;
        self.runs_at(site).try_for_each(|earlier| match (earlier.ended, site.on_doubt) {
            (Some((Verdict::Release, _)), _) => Ok(()),
            (Some((Verdict::Keep, at)), _) if ttl.is_some_and(|ttl| at + ttl <= now) => Ok(()),
            (_, OnDoubt::Hold) => Err("a key runs again only after a release or its expiry"),
            (Some((Verdict::Unknown, _)), _) => Ok(()),
            _ => require(!self.is_fault_free, "without faults, a holder keeps its key"),
        })
    }

    /// A key in doubt stays bound to its request, and from its first doubt on each attempt has a number of its own.
    pub(super) fn keeps_doubts(&self, site: Site, attempt: u32, request: usize) -> Checked {
        require(self.doubts(site.key).all(|run| run.request == request), DOUBT_IS_KEPT)?;
        let mut since_doubt = self.runs_at(site).skip_while(|run| run.attempt == 1 && !run.ended_unknown());
        let may_have_expired = self.keys[site.key].short_ttl.is_some();
        require(
            may_have_expired || since_doubt.all(|run| run.attempt != attempt),
            "no attempt number repeats after a doubt",
        )
    }

    /// Once all is settled, a key shows each doubt that no result and no hook has settled.
    pub(super) fn shows_doubts(&self, key: usize, state: Option<KeyState>) -> Checked {
        let is_shown = |run: &Run| match state {
            Some(KeyState::Unknown | KeyState::Done) => true,
            Some(KeyState::Failed) => self.receipt(run.site).is_some(),
            _ => false,
        };
        require(self.doubts(key).all(is_shown), DOUBT_IS_KEPT)
    }

    /// The runs that may have had an effect of their own, and that no hook has fenced.
    fn doubts(&self, key: usize) -> impl Iterator<Item = &Run> {
        let is_resumable = self.keys[key].kind == Kind::Steps { resumable: true };
        let runs = self.runs.iter().enumerate().filter(move |(number, run)| {
            run.site.key == key
                && run.ended_unknown()
                && !(is_resumable && run.site.step.is_empty())
                && !self.is_fenced(*number)
        });
        runs.map(|(_, run)| run)
    }

    /// Returns the run's number.
    pub(super) fn start(&mut self, site: Site, attempt: u32, request: usize, arrived: Timestamp) -> usize {
        self.runs.push(Run { site, attempt, request, arrived, receipt: None, ended: None });
        self.runs.len() - 1
    }

    /// Attempts count from 1 again after a release, so a fence also goes by time.
    pub(super) fn is_fenced(&self, run: usize) -> bool {
        let Run { site, attempt, arrived, .. } = self.runs[run];
        self.fences
            .iter()
            .any(|(at, fence)| *at == site && fence.attempt == attempt && arrived <= fence.claimed_at)
    }

    pub(super) fn effect(&mut self, run: usize, receipt: &str) -> Checked {
        let site = self.runs[run].site;
        let is_first = self.receipt(site).is_none();
        self.runs[run].receipt = Some(receipt.into());
        require(is_first || site.on_doubt != OnDoubt::Recover, "an effect with a recover hook happens once")
    }

    pub(super) fn end(&mut self, run: usize, verdict: Verdict) {
        self.runs[run].ended = Some((verdict, self.clock.now()));
    }

    /// What a truthful recover hook does: it finds the effect, or makes sure that the attempt can no longer have one.
    pub(super) fn find_or_fence(&mut self, site: Site, attempt: Unsettled) -> Option<String> {
        let receipt = self.receipt(site);
        if receipt.is_none() {
            self.fences.push((site, attempt));
        }
        receipt
    }

    pub(super) fn commit(&mut self, result: Bytes, expires_at: Timestamp) {
        self.committed.push((result, expires_at));
    }

    pub(super) fn crash(&mut self, key: usize) {
        self.history[key].had_crash = true;
    }

    pub(super) fn answer(&mut self, call: Call, arrived: Timestamp, ran: bool, answer: &Answer) -> Checked {
        let is_undisturbed = self.is_fault_free || call.is_probe;
        match answer {
            Answer::Final(receipts) => self.final_answer(call, arrived, ran, receipts),
            Answer::Failed => require(ran, "a failure that was not kept reaches only its own caller"),
            Answer::Mismatch => require(!ran, "a refused call has not run"),
            Answer::InProgress => require(!call.is_probe, "no key stays in progress"),
            Answer::StoreFailed => require(!is_undisturbed, "a store that works serves every call"),
            Answer::Unknown => {
                require(!is_undisturbed || self.may_be_unknown(call), "a key is unknown only for a reason")
            }
            Answer::Unexpected(_) => Err("every record can be read"),
        }
    }

    fn final_answer(&mut self, call: Call, arrived: Timestamp, ran: bool, receipts: &str) -> Checked {
        let own = receipt_prefix(call);
        let is_own = receipts.split_inclusive('>').all(|receipt| receipt.starts_with(&own));
        require(is_own, "no caller gets another's result")?;
        let (key, history) = (self.keys[call.key], &mut self.history[call.key]);
        if !ran {
            let contains =
                |result: &Bytes| result.windows(receipts.len()).any(|part| part == receipts.as_bytes());
            let is_kept =
                self.committed.iter().any(|(result, expires_at)| *expires_at > arrived && contains(result));
            require(is_kept, "a replay is of a result that the store took and still keeps")?;
            history.first_replay.get_or_insert(self.clock.now());
        }
        // Under `rerun`, a holder that was superseded still gives its own caller its own result.
        if key.short_ttl.is_some() || (ran && key.kind == Kind::Effect(OnDoubt::Rerun)) {
            return Ok(());
        }
        let first = history.answer.get_or_insert_with(|| receipts.into());
        require(first == receipts, "all successful answers for a key are equal")
    }

    /// A probe's recover hooks answer, so only a key or step under `hold` can stay unknown for it.
    fn may_be_unknown(&self, call: Call) -> bool {
        let can_stay_unknown =
            matches!(self.keys[call.key].kind, Kind::Effect(OnDoubt::Hold) | Kind::Steps { .. });
        let left_in_doubt = |run: &Run| {
            run.site.key == call.key
                && run.ended_unknown()
                && (run.site.on_doubt == OnDoubt::Hold || !call.is_probe)
        };
        (can_stay_unknown && self.history[call.key].had_crash) || self.runs.iter().any(left_in_doubt)
    }

    fn receipt(&self, site: Site) -> Option<String> {
        self.runs_at(site).find_map(|run| run.receipt.clone())
    }

    fn runs_at(&self, site: Site) -> impl Iterator<Item = &Run> {
        self.runs.iter().filter(move |run| run.site == site)
    }
}

/// A receipt names the key, the request and the run that made it.
pub(super) fn receipt(call: Call, run: usize) -> String {
    format!("{}{run}>", receipt_prefix(call))
}

fn receipt_prefix(call: Call) -> String {
    format!("<key {} request {} run ", call.key, call.request)
}

fn require(is_kept: bool, rule: &'static str) -> Checked {
    if is_kept { Ok(()) } else { Err(rule) }
}
