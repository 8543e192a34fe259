//! A leased claim from its start to its ending.

use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use tokio::time::Instant;

use super::claim::Batched;
use super::{Admission, Claim, Detached, Ended, Ending, Mode, Request, Resolved, Start, Stored};
use crate::attempt::{Guarding, Held};
use crate::engine::{Abandoned, AbandonedClaims, Busy, CLOSE_WATCH, Completion, Delivery, KeyName, Renewer};
use crate::policy::OnUnknown;
use crate::record::{Cause, Entry, Head, OPERATION, REOPENED};
use crate::store::{Action, Bytes, Op, Reply};
use crate::{Attempt, Error, Operation, Outcome, Refusal, Timestamp};

/// The leased mode, for effects anywhere.
#[derive(Clone, Copy, Debug)]
pub struct Leased;

/// The leased mode, for an entry point that bounds its memory.
pub struct LeasedWith(pub Box<dyn Custody>);

/// An entry point's part in one call's result. It is dropped once the store has that result, which may be long after
/// the call has returned.
pub trait Custody: Send + Sync {
    /// Whether there is room for another result. If not, a new key is refused as overloaded, and a replay is served.
    fn has_room(&self) -> bool;

    /// Is shown the result as it sets out for the store.
    fn hold(&mut self, result: &Stored);

    /// The note for [`Stored::Omitted`], which takes the result's place if the store will not take that.
    fn note(&self) -> Bytes;
}

/// The right to run an operation. It is renewed until it ends, and dropping it makes the outcome unknown.
#[must_use = "dropping a lease makes its outcome unknown"]
pub struct Lease {
    attempt: Attempt,
    open: Option<Open>,
}

struct Open {
    busy: Busy,
    renewer_slot: usize,
    /// How many copies of its claim may still land.
    echoes: u32,
    custody: Option<Box<dyn Custody>>,
}

impl Operation {
    /// Claims the request's key, or finds its answer. If it is cancelled, a claim that it made is taken back.
    pub fn begin(&self, request: &Request<'_>) -> impl Future<Output = Result<Start<Lease>, Error>> + Send {
        self.begin_with(request, None)
    }

    async fn begin_with(
        &self,
        request: &Request<'_>,
        custody: Option<Box<dyn Custody>>,
    ) -> Result<Start<Lease>, Error> {
        let admission = Admission::new(self, request)?;
        let busy = Busy::admit(&self.engine).inspect_err(|_| admission.report(Outcome::Overloaded))?;
        let has_room = custody.as_ref().is_none_or(|custody| custody.has_room());
        let mut ledger = Batched::new(&self.engine, has_room);
        let start = admission.enter(&mut ledger).await.map_err(|error| match error {
            Error::NotRun(Refusal::Overloaded(_)) if !has_room => {
                Refusal::Overloaded("too many results are waiting for the store or for their callers").into()
            }
            error => error,
        })?;
        Ok(start.map(|held| {
            let open = (held.guarding == Guarding::Leased).then(|| Open {
                busy,
                renewer_slot: Renewer::add(&held, ledger.leased_since.unwrap_or(held.started)),
                echoes: ledger.echoes,
                custody,
            });
            Lease { attempt: Attempt(held), open }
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
    goes_soon: bool,
}

impl Open {
    /// All but the waiting is done before the future is polled, so that dropping it unpolled leaks no renewal.
    fn end(mut self, held: Arc<Held>, ending: Ending) -> impl Future<Output = Ended> + Send + 'static {
        if let (Some(custody), Ending::Keep(result) | Ending::KeepFailure(result)) =
            (&mut self.custody, &ending)
        {
            custody.hold(result);
        }
        let LastWrite { op, if_late, outcome, is_completion, goes_soon } = last_write(&held, ending);
        let completion = is_completion.then(|| Completion { held: held.clone(), custody: self.custody });
        // A result that is on its way keeps its lease, so that a slow write does not look like a crash. Any other ending
        // stays on the renewer's list only so that a drain can name its key.
        let renewing = Renewing(held.clone(), self.renewer_slot);
        if !is_completion {
            held.lease.end();
        }
        let (echoes, sent) = (if goes_soon { self.echoes } else { 0 }, Instant::now());
        let copy = held.operation.cache().and(op.action.write()).map(|write| {
            let mut copy = write.record(Timestamp(0));
            copy.head = held.progress.lock().head().clone();
            Box::new(copy)
        });
        let landed = move |reply: &Reply| {
            drop(renewing);
            if let (Reply::Applied, Some(cache), Some(copy)) = (reply, held.operation.cache(), copy) {
                cache.fill(held.id, &copy, sent);
            }
            if echoes > 0 {
                let (owner, lease) = (held.owner, held.operation.settings().lease);
                let undo = Op { id: held.id, action: Action::Release(owner) };
                let echo = Abandoned { owner, undo, copies: echoes, lease, name: KeyName::of(&held) };
                AbandonedClaims::add(&held.operation.engine, echo, Duration::ZERO);
            }
            held.operation.engine.0.rooms.wake(&held.id);
            held.report(if is_completion && is_superseded(&held, reply, sent) {
                Outcome::Superseded
            } else {
                outcome
            });
        };
        let ended = if outcome == Outcome::Unknown { Ended::Unknown } else { Ended::Settled };
        Delivery::new(self.busy, op)
            .if_late(if_late)
            .completing(completion)
            .attend(landed)
            .map(move |_| ended)
    }
}

/// Closes the attempt's journal, and decides what its ending does to the record.
fn last_write(held: &Held, ending: Ending) -> LastWrite {
    let (settings, mut progress) = (held.operation.settings(), held.progress.lock());
    let (summary, outcome) = (progress.close(), ending.outcome());
    let resolved =
        match ending.resolve(settings.on_error, held.operation.plan.resumable || summary.step_failed) {
            Resolved::Unknown(cause) => {
                Resolved::Unknown(Cause { undeclared: cause.undeclared || summary.undeclared, ..cause })
            }
            _ if summary.step_unknown => {
                Resolved::Unknown(Cause { undeclared: summary.undeclared, status: None })
            }
            resolved => resolved,
        };
    let write = |head, result: Option<Bytes>, outcome| LastWrite {
        op: held.update(head, result, Duration::ZERO, settings.unknown_ttl()),
        if_late: None,
        outcome,
        is_completion: false,
        goes_soon: false,
    };
    match resolved {
        Resolved::Keep(stored) => {
            let result = held.operation.engine.0.sealer.seal(&held.id, OPERATION, &stored);
            LastWrite {
                op: held.update(progress.grown_head(), Some(result), Duration::ZERO, settings.ttl),
                if_late: None,
                outcome,
                is_completion: true,
                goes_soon: settings.ttl <= CLOSE_WATCH,
            }
        }
        Resolved::Unknown(cause) => {
            if cause.undeclared && settings.on_unknown == OnUnknown::Hold {
                tracing::error!(
                    operation = held.operation.name(),
                    key = ?held.key,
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
            let head = progress.note(&Entry::Cleared { name: OPERATION, attempt: held.number });
            if summary.earlier_doubt {
                return write(head, None, Outcome::Unknown);
            }
            let reopening = write(head, Some(Bytes::from_static(REOPENED)), outcome);
            // Deleting the record restarts the count of attempts, which is safe only if none was ever in doubt.
            match held.lease.unbroken_until().filter(|_| held.number == 1 && !summary.any_step) {
                Some(until) => LastWrite {
                    op: Op { id: held.id, action: Action::Release(held.owner) },
                    if_late: Some((until - settings.lease / 3, reopening.op)),
                    goes_soon: true,
                    ..reopening
                },
                None => reopening,
            }
        }
    }
}

/// Whether a completion that was first sent at `sent` came too late, because its key had been given up.
fn is_superseded(held: &Held, reply: &Reply, sent: Instant) -> bool {
    match reply {
        Reply::Applied => false,
        // An earlier copy landed, or a hook or an operator found this very attempt's result.
        Reply::Found(record)
            if record.result.as_deref().is_some_and(|result| result != REOPENED)
                && (record.owner == held.owner
                    || Head::decode(&record.head).is_ok_and(|head| held.claimed(&head))) =>
        {
            false
        }
        // After that long, an earlier copy may have landed and expired.
        _ => sent.elapsed() < held.operation.settings().ttl,
    }
}

/// Stops the renewals when it is dropped.
struct Renewing(Arc<Held>, usize);

impl Drop for Renewing {
    fn drop(&mut self) {
        self.0.operation.engine.0.renewer.remove(self.1);
    }
}
