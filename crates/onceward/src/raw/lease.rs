//! A leased claim from its start to its ending.

use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use tokio::time::Instant;

use super::claim::Batched;
use super::{Admission, Detached, Ending, Request, Start};
use crate::attempt::Mode;
use crate::engine::{Busy, Delivery, Renewer};
use crate::record::REOPENED;
use crate::store::{Action, Bytes, Op, Reply};
use crate::{Attempt, Error, Operation, Outcome, Timestamp};

/// The right to run an operation. It is renewed until it ends, and dropping it makes the outcome unknown.
#[must_use = "dropping a lease makes its outcome unknown"]
pub struct Lease {
    attempt: Attempt,
    open: Option<Open>,
}

struct Open {
    busy: Busy,
    renewer_slot: usize,
    may_echo: bool,
}

impl Operation {
    /// Claims the request's key, or finds its answer. If it is cancelled, a claim that it made is taken back.
    pub async fn begin(&self, request: &Request<'_>) -> Result<Start<Lease>, Error> {
        let admission = Admission::new(self, request)?;
        let busy = Busy::admit(&self.engine).inspect_err(|_| admission.report(Outcome::Overloaded))?;
        let mut ledger = Batched::new(&self.engine);
        Ok(match admission.enter(&mut ledger).await? {
            Start::Replay(stored) => Start::Replay(stored),
            Start::Run(held) => {
                let open = (held.mode == Mode::Leased).then(|| Open {
                    busy,
                    renewer_slot: Renewer::add(&held, ledger.leased_since.unwrap_or(held.started)),
                    may_echo: ledger.may_echo,
                });
                Start::Run(Lease { attempt: Attempt(held), open })
            }
        })
    }
}

impl Lease {
    /// The attempt that it is for.
    pub fn attempt(&self) -> &Attempt {
        &self.attempt
    }

    /// Records the ending, and says whether it stands as given: an unknown step makes any ending unknown.
    ///
    /// It returns once the store has the write, or after 4 seconds. The write is retried until it lands, also if this
    /// is cancelled.
    pub async fn end(mut self, ending: Ending) -> bool {
        let Some(open) = self.open.take() else { return true };
        open.end(self.attempt.clone(), ending).await
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        if let Some(open) = self.open.take() {
            drop(Detached::new(open.end(self.attempt.clone(), Ending::Unknown)));
        }
    }
}

impl Open {
    /// All but the waiting is done before the future is polled, so that dropping it unpolled leaks no renewal.
    fn end(self, Attempt(held): Attempt, ending: Ending) -> impl Future<Output = bool> + Send + 'static {
        let (settings, shared) = (held.operation.settings(), &held.operation.engine.0);
        let steps = held.progress.lock().close();
        let ending = if steps.any_unknown { Ending::Unknown } else { ending };
        let done = |result, keep| held.update(steps.unsent_head.clone(), Some(result), Duration::ZERO, keep);
        let op = match &ending {
            Ending::Keep(stored) => done(shared.sealer.seal(&held.id, "", stored), settings.ttl),
            Ending::Release if steps.any_effect => done(Bytes::from_static(REOPENED), settings.unknown_ttl()),
            Ending::Release => Op { id: held.id, action: Action::Release(held.owner) },
            Ending::Unknown => {
                held.ended_unknown.store(true, SeqCst);
                held.update(steps.unsent_head.clone(), None, Duration::ZERO, settings.unknown_ttl())
            }
        };
        // A result that is on its way keeps its lease, so that a slow write does not look like a crash.
        let renewing = Renewing(held.clone(), self.renewer_slot);
        let renewing = matches!(ending, Ending::Keep(_)).then_some(renewing);
        // A late copy of the claim lands if the record has gone by then, and nobody would ever end it.
        let goes_soon = match ending {
            Ending::Keep(_) => settings.ttl <= Delivery::landing_time(settings.lease),
            Ending::Release => !steps.any_effect,
            Ending::Unknown => false,
        };
        let clears_echo = self.may_echo && goes_soon;
        let copy = held.operation.cache().and(op.action.write()).map(|write| {
            let mut copy = write.record(Timestamp(0));
            copy.head = steps.head;
            Box::new((copy, Instant::now()))
        });
        let (outcome, holder) = (ending.outcome(), held.clone());
        let landed = move |reply: &Reply| {
            drop(renewing);
            match (reply, holder.operation.cache(), copy) {
                (Reply::Applied, Some(cache), Some(copy)) => cache.fill(holder.id, &copy.0, copy.1),
                (Reply::Refused, ..) => {
                    tracing::info!(key = ?holder.key, "a key's ending was recorded before, or it was taken over");
                }
                _ => {}
            }
            if clears_echo {
                let release = Op { id: holder.id, action: Action::Release(holder.owner) };
                Delivery::repeat(&holder.operation.engine, release, holder.operation.settings().lease);
            }
            holder.operation.engine.0.rooms.wake(&holder.id);
            holder.report(outcome);
        };
        let delivery = Delivery::new(self.busy, op);
        async move {
            delivery.attend(landed).await;
            !steps.any_unknown
        }
    }
}

/// Stops the renewals when it is dropped.
struct Renewing(std::sync::Arc<crate::attempt::Held>, usize);

impl Drop for Renewing {
    fn drop(&mut self) {
        self.0.operation.engine.0.renewer.remove(self.1);
    }
}
