//! The leased mode: claims a key, keeps its lease renewed, and decides which write records its ending.

use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use tokio::time::Instant;

use super::admission::Admission;
use super::attempt::Attempt;
use super::batched_claim::BatchedWriter;
use super::ending::{Ended, Ending, Resolved};
use super::request::{Request, Start};
use super::run_loop::{Claim, Mode};
use crate::base::{Detached, Error, Outcome, Refusal, Timestamp};
use crate::format::{Cause, Entry, Head, OPERATION, REOPENED};
use crate::policy::OnUnknown;
use crate::runtime::{
    Abandoned, ClaimMode, ClaimState, Completion, Delivery, InFlightGuard, LATE_CLAIM_WINDOW, Leaseholder,
    Operation, ResultBudget,
};
use crate::store::{Action, Bytes, Op, Reply};

/// The leased mode, for effects anywhere.
#[derive(Clone, Copy, Debug)]
pub struct Leased;

/// The leased mode, for an entry point that bounds its memory.
pub struct LeasedWith(pub Box<dyn ResultBudget>);

/// The right to run an operation. It is renewed until it ends, and dropping it makes the outcome unknown.
#[must_use = "dropping a lease makes its outcome unknown"]
pub struct Lease {
    attempt: Attempt,
    open: Option<Open>,
}

struct Open {
    in_flight: InFlightGuard,
    renewer_slot: usize,
    /// How many copies of its claim may still land.
    duplicate_claims: u32,
    budget: Option<Box<dyn ResultBudget>>,
}

impl Operation {
    /// Claims the request's key, or finds its answer. If it is cancelled, a claim that it made is taken back.
    pub fn begin(&self, request: &Request<'_>) -> impl Future<Output = Result<Start<Lease>, Error>> + Send {
        self.begin_with(request, None)
    }

    async fn begin_with(
        &self,
        request: &Request<'_>,
        budget: Option<Box<dyn ResultBudget>>,
    ) -> Result<Start<Lease>, Error> {
        let admission = Admission::new(self, request)?;
        let in_flight =
            InFlightGuard::admit(&self.engine).inspect_err(|_| admission.report(Outcome::Overloaded))?;
        let has_room = budget.as_ref().is_none_or(|budget| budget.has_room());
        let mut writer = BatchedWriter::new(&self.engine, has_room);
        let start = admission.enter(&mut writer).await.map_err(|error| match error {
            Error::NotRun(Refusal::Overloaded(_)) if !has_room => {
                Refusal::Overloaded("too many results are waiting for the store or for their callers").into()
            }
            error => error,
        })?;
        Ok(start.map(|claim| {
            let open = (claim.mode == ClaimMode::Leased).then(|| Open {
                in_flight,
                renewer_slot: self
                    .engine
                    .0
                    .renewer
                    .add(claim.clone(), writer.leased_since.unwrap_or(claim.started)),
                duplicate_claims: writer.duplicate_claims,
                budget,
            });
            Lease { attempt: Attempt(claim), open }
        }))
    }
}

impl Mode for LeasedWith {
    type Claim = Lease;

    fn begin(
        self,
        operation: &Operation,
        request: &Request<'_>,
    ) -> impl Future<Output = Result<Start<(Lease, ())>, Error>> + Send {
        operation.begin_with(request, Some(self.0)).map(|start| Ok(start?.map(|lease| (lease, ()))))
    }
}

impl Mode for Leased {
    type Claim = Lease;

    fn begin(
        self,
        operation: &Operation,
        request: &Request<'_>,
    ) -> impl Future<Output = Result<Start<(Lease, ())>, Error>> + Send {
        operation.begin(request).map(|start| Ok(start?.map(|lease| (lease, ()))))
    }
}

impl Claim for Lease {
    type Unit = ();

    fn attempt(&self) -> &Attempt {
        &self.attempt
    }

    fn finish(self, _: Option<()>, ending: Ending) -> impl Future<Output = Result<Ended, Error>> + Send {
        self.end(ending).map(Ok)
    }
}

impl Lease {
    /// Records the ending, and says what it came to.
    ///
    /// It returns once the store has the write, or after 4 seconds. The write is retried until it lands, also if this
    /// is cancelled. A result that the store keeps refusing while it takes other writes is left out.
    pub async fn end(mut self, ending: Ending) -> Ended {
        let Some(open) = self.open.take() else { return ending.unguarded() };
        open.end(self.attempt.0.clone(), ending).await
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        if let Some(open) = self.open.take() {
            drop(Detached::new(open.end(self.attempt.0.clone(), Ending::Unknown(None))));
        }
    }
}

/// The last write of an attempt.
struct LastWrite {
    op: Op,
    /// What is sent in its place from this time on.
    if_late: Option<(Instant, Op)>,
    outcome: Outcome,
    is_completion: bool,
    /// Whether the record is gone before a late copy of its claim has stopped coming.
    is_short_lived: bool,
}

impl Open {
    /// All but the waiting is done before the future is polled, so that dropping it unpolled leaks no renewal.
    fn end(mut self, claim: Arc<ClaimState>, ending: Ending) -> impl Future<Output = Ended> + Send + 'static {
        if let (Some(budget), Ending::Keep(result) | Ending::KeepFailure(result)) =
            (&mut self.budget, &ending)
        {
            budget.charge(result);
        }
        let LastWrite { op, if_late, outcome, is_completion, is_short_lived } = last_write(&claim, ending);
        let completion = is_completion.then(|| Completion { claim: claim.clone(), budget: self.budget });
        // A result that is on its way keeps its lease, so that a slow write does not look like a crash. Any other ending
        // stays on the renewer's list only so that a drain can name its key.
        let renewal_guard = RenewalGuard(claim.clone(), self.renewer_slot);
        if !is_completion {
            claim.lease.end();
        }
        let (duplicate_claims, sent) =
            (if is_short_lived { self.duplicate_claims } else { 0 }, Instant::now());
        let copy = claim.operation.cache().and(op.action.write()).map(|write| {
            let mut copy = write.record(Timestamp(0));
            copy.head = claim.progress.lock().head().clone();
            Box::new(copy)
        });
        let on_reply = move |reply: &Reply| {
            drop(renewal_guard);
            if let (Reply::Applied, Some(cache), Some(copy)) = (reply, claim.operation.cache(), copy) {
                cache.fill(claim.id, &copy, sent);
            }
            if duplicate_claims > 0 {
                let (owner, lease) = (claim.owner, claim.operation.settings().lease);
                let undo = Op { id: claim.id, action: Action::Release(owner) };
                let duplicate =
                    Abandoned { owner, undo, copies: duplicate_claims, lease, name: claim.key_name() };
                claim.operation.engine.0.abandoned.add(duplicate, Duration::ZERO);
            }
            claim.operation.engine.0.waiters.wake(&claim.id);
            claim.report(if is_completion && is_superseded(&claim, reply, sent) {
                Outcome::Superseded
            } else {
                outcome
            });
        };
        let ended = if outcome == Outcome::Unknown { Ended::Unknown } else { Ended::Settled };
        Delivery::new(self.in_flight, op)
            .if_late(if_late)
            .completing(completion)
            .send(on_reply)
            .map(move |_| ended)
    }
}

/// Closes the attempt's journal, and decides what its ending does to the record.
fn last_write(claim: &ClaimState, ending: Ending) -> LastWrite {
    let (settings, mut progress) = (claim.operation.settings(), claim.progress.lock());
    let (summary, outcome) = (progress.close(), ending.outcome());
    let resolved =
        match ending.resolve(settings.on_error, claim.operation.config.resumable || summary.step_failed) {
            Resolved::Unknown(cause) => {
                Resolved::Unknown(Cause { undeclared: cause.undeclared || summary.undeclared, ..cause })
            }
            _ if summary.step_unknown => {
                Resolved::Unknown(Cause { undeclared: summary.undeclared, status: None })
            }
            resolved => resolved,
        };
    let write = |head, result: Option<Bytes>, outcome| LastWrite {
        op: claim.update(head, result, Duration::ZERO, settings.unknown_ttl()),
        if_late: None,
        outcome,
        is_completion: false,
        is_short_lived: false,
    };
    match resolved {
        Resolved::Keep(stored) => {
            let result = claim.operation.engine.0.sealer.seal(&claim.id, OPERATION, &stored);
            LastWrite {
                op: claim.update(progress.grown_head(), Some(result), Duration::ZERO, settings.ttl),
                if_late: None,
                outcome,
                is_completion: true,
                is_short_lived: settings.ttl <= LATE_CLAIM_WINDOW,
            }
        }
        Resolved::Unknown(cause) => {
            if cause.undeclared && settings.on_unknown == OnUnknown::Hold {
                tracing::error!(
                    operation = claim.operation.name(),
                    key = ?claim.key,
                    status = cause.status,
                    "an undeclared error holds a key. If that error means that nothing happened, declare so \
                     (`.harmless()`, a verdict, or `Idempotency-Outcome: release`), or set `on_error = \"release\"`"
                );
            }
            if cause != Cause::default() {
                progress.note(&Entry::Explained(cause));
            }
            write(progress.grown_head(), None, Outcome::Unknown)
        }
        Resolved::Release => {
            let head = progress.note(&Entry::Cleared { name: OPERATION, attempt: claim.number });
            if summary.earlier_doubt {
                return write(head, None, Outcome::Unknown);
            }
            let reopening = write(head, Some(Bytes::from_static(REOPENED)), outcome);
            // Deleting the record restarts the count of attempts, which is safe only if none was ever in doubt.
            match claim.lease.unbroken_until().filter(|_| claim.number == 1 && !summary.any_step) {
                Some(until) => LastWrite {
                    op: Op { id: claim.id, action: Action::Release(claim.owner) },
                    if_late: Some((until - settings.lease / 3, reopening.op)),
                    is_short_lived: true,
                    ..reopening
                },
                None => reopening,
            }
        }
    }
}

/// Whether a completion that was first sent at `sent` came too late, because its key had been given up.
fn is_superseded(claim: &ClaimState, reply: &Reply, sent: Instant) -> bool {
    match reply {
        Reply::Applied => false,
        // An earlier copy landed, or a hook or an operator found this very attempt's result.
        Reply::Found(record)
            if record.result.as_deref().is_some_and(|result| result != REOPENED)
                && (record.owner == claim.owner
                    || Head::decode(&record.head).is_ok_and(|head| claim.claimed(&head))) =>
        {
            false
        }
        // After that long, an earlier copy may have landed and expired.
        _ => sent.elapsed() < claim.operation.settings().ttl,
    }
}

/// Stops the renewals when it is dropped.
struct RenewalGuard(Arc<ClaimState>, usize);

impl Drop for RenewalGuard {
    fn drop(&mut self) {
        self.0.operation.engine.0.renewer.remove(self.1);
    }
}
