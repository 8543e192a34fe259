//! The inbox: each consumer group handles each event once.

use std::time::Duration;

use hashbrown::HashSet;

use crate::decision::{Decision, decide};
use crate::engine::Busy;
use crate::policy::{OnUnknown, PolicyError};
use crate::raw::{
    Admission, Ending, Request, Start, Stored, apply_in, broken_contract, commit, outcome_of, rollback, undo,
};
use crate::record::Head;
use crate::store::{Action, Bytes, Op, Reply, Rivals, Savepoint, Transaction, Write};
use crate::{Attempt, Doubt, Engine, Error, Fingerprint, Operation, Outcome, Policy, Refusal};

const RETENTION: Duration = Duration::from_secs(7 * 24 * 3600);
const LARGEST_BATCH: usize = 10_000;
/// A record says that its event was handled, and holds no payload.
const HANDLED: Stored = Stored::Value(Bytes::new());

/// Remembers which events a consumer group has handled, from [`Engine::inbox`]. It is cheap to clone.
#[derive(Clone, Debug)]
pub struct Inbox {
    operation: Operation,
    group: std::sync::Arc<str>,
}

/// What became of an event. Acknowledge it if and only if [`should_ack`](Self::should_ack) says so, and in a
/// transaction only after your commit.
#[derive(Debug)]
#[must_use = "the outcome says whether to acknowledge the event"]
pub enum Handled<T, E> {
    /// The handler ran now, and gave this.
    Processed(T),
    /// It was handled before.
    Duplicate,
    /// Another consumer holds it, and may yet fail. Never acknowledge it.
    Busy,
    /// The handler or the store failed. Let it be delivered again.
    Failed(Error<E>),
}

impl<T, E> Handled<T, E> {
    /// Whether the event is done with.
    pub fn should_ack(&self) -> bool {
        matches!(self, Self::Processed(_) | Self::Duplicate)
    }

    fn refused(error: Error) -> Self {
        match error {
            Error::NotRun(Refusal::InProgress) => Self::Busy,
            other => Self::Failed(other.widen()),
        }
    }
}

impl Engine {
    /// The inbox of a consumer group. `ttl` is its retention, 7 days by default, and `on_unknown` is `rerun`, since
    /// losing an event is worse than repeating it. `policy` and its profile change those; the defaults do not.
    pub fn inbox(&self, group: &str, policy: Policy) -> Result<Inbox, PolicyError> {
        let place = format!("inbox {group:?}");
        if group.is_empty() {
            return Err(PolicyError::new(place, "the consumer group needs a name"));
        }
        let preset = Policy::new()
            .ttl(RETENTION)
            .on_unknown(OnUnknown::Rerun)
            .key_format(crate::policy::KeyFormat::Any);
        let settings = self.0.policies.resolve_over(&place, &policy, &preset)?;
        Ok(Inbox { operation: Operation::new(self, "inbox", settings), group: group.into() })
    }
}

impl Inbox {
    /// Handles an event under a lease, on any store, for effects outside SQL. Any error lets it be handled again.
    ///
    /// **After a crash, a panic or cancelling, the handler runs again by default**, so its effect may be repeated.
    pub async fn handle<T, E, Fut>(
        &self,
        event_id: &str,
        handler: impl FnOnce(Attempt) -> Fut,
    ) -> Handled<T, E>
    where
        Fut: Future<Output = Result<T, E>>,
    {
        let lease = match self.operation.begin(&self.request(event_id, &Fingerprint::none())).await {
            Ok(Start::Run(lease)) => lease,
            Ok(Start::Replay(_)) => return Handled::Duplicate,
            Err(error) => return Handled::refused(error),
        };
        let result = handler(lease.attempt().clone()).await;
        let stands = lease.end(if result.is_ok() { Ending::Keep(HANDLED) } else { Ending::Release }).await;
        match result {
            Ok(value) if stands => Handled::Processed(value),
            Ok(_) => Handled::Failed(Error::MayHaveRun(Doubt::Unsettled)),
            Err(error) => Handled::Failed(Error::Failed(error)),
        }
    }

    /// Claims an event and handles it inside your transaction. `unit` comes from a SQL store's `join`.
    ///
    /// It waits up to `wait.max_duration` for a rival that has not committed. An error, a panic or cancelling undoes
    /// the claim and the handler's writes; cancelling in its last round trip may leave both.
    pub async fn process<U: Transaction, T, E>(
        &self,
        mut unit: U,
        event_id: &str,
        handler: impl AsyncFnOnce(&mut U::Connection) -> Result<T, E>,
    ) -> Handled<T, E> {
        let none = Fingerprint::none();
        let request = [self.request(event_id, &none)];
        let marks = match self.mark(&mut unit, &request).await {
            Ok(marks) => marks,
            Err(error) => {
                rollback(unit).await;
                return Handled::refused(error);
            }
        };
        if marks.is_new != [true] {
            rollback(unit).await;
            marks.report(Outcome::Replay);
            return Handled::Duplicate;
        }
        match handler(unit.connection()).await {
            Ok(value) => {
                marks.commit(unit).await.map_or_else(Handled::refused, |_| Handled::Processed(value))
            }
            Err(error) => {
                let undone = undo(unit).await;
                marks.report(Outcome::Failure);
                undone.map_or_else(Handled::refused, |()| Handled::Failed(Error::Failed(error)))
            }
        }
    }

    /// Marks an event as handled inside your transaction, and says whether it is new. Handle it before you commit.
    /// See [`mark_batch`](Self::mark_batch).
    pub async fn mark_if_first_seen(&self, unit: impl Savepoint, event_id: &str) -> Result<bool, Error> {
        Ok(!self.mark_batch(unit, [event_id], |id| id).await?.is_empty())
    }

    /// Marks up to 10,000 events as handled in one statement inside your transaction, and gives the new ones in their
    /// order, each id once. Handle them before you commit.
    ///
    /// It waits up to `wait.max_duration` for rivals that have not committed. If an event is still held elsewhere
    /// then, the error is [`Refusal::InProgress`]. After any error, and if it is cancelled, none is marked.
    pub async fn mark_batch<Event>(
        &self,
        mut unit: impl Savepoint,
        events: impl IntoIterator<Item = Event>,
        id_of: impl Fn(&Event) -> &str,
    ) -> Result<Vec<Event>, Error> {
        let events = Vec::from_iter(events);
        let is_first: Vec<bool> = {
            let mut seen = HashSet::with_capacity(events.len());
            events.iter().map(|event| seen.insert(id_of(event))).collect()
        };
        let events = keep(events, is_first);
        let none = Fingerprint::none();
        let requests: Vec<_> = events.iter().map(|event| self.request(id_of(event), &none)).collect();
        let is_new = match self.mark(&mut unit, &requests).await {
            Ok(marks) => marks.commit(unit).await?,
            Err(error) => {
                rollback(unit).await;
                return Err(error);
            }
        };
        Ok(keep(events, is_new))
    }

    fn request<'a>(&'a self, event_id: &'a str, none: &'a Fingerprint) -> Request<'a> {
        Request { scope: Some(self.group.as_bytes()), route: &self.group, ..Request::new(event_id, none) }
    }

    async fn mark<'a>(
        &'a self,
        unit: &mut impl Transaction,
        requests: &'a [Request<'a>],
    ) -> Result<Marks<'a>, Error> {
        if requests.len() > LARGEST_BATCH {
            return Err(Refusal::Invalid("a batch has 10,000 events at most; split it".into()).into());
        }
        let admissions = requests.iter().map(|request| Admission::new(&self.operation, request));
        let mut marks = Marks {
            admissions: admissions.collect::<Result<_, _>>()?,
            is_new: vec![true; requests.len()],
            _busy: Busy::admit(&self.operation.engine)?,
        };
        let guarded = if self.operation.settings().enabled { &marks.admissions[..] } else { &[] };
        let claimed = self.claim_all(unit, guarded, &mut marks.is_new).await;
        if let Err(error) = &claimed {
            marks.admissions.iter().for_each(|admission| admission.report(outcome_of(error)));
        }
        claimed.map(|()| marks)
    }

    /// Writes each event's record as done at once, since it commits only with the event's effects.
    async fn claim_all(
        &self,
        unit: &mut impl Transaction,
        admissions: &[Admission<'_>],
        is_new: &mut [bool],
    ) -> Result<(), Error> {
        let (settings, sealer) = (self.operation.settings(), &self.operation.engine.0.sealer);
        let rivals = Rivals::Await(settings.wait.max_duration);
        let done = |id, claim: Write| Write::done(claim.head, sealer.seal(id, "", &HANDLED), settings.ttl);
        let claims: Vec<_> = admissions
            .iter()
            .map(|admission| Op {
                id: admission.id,
                action: Action::Claim(done(&admission.id, admission.first_claim())),
            })
            .collect();
        let replies = apply_in(unit, &claims, rivals).await.map_err(Refusal::from)?;

        let mut takeovers = Vec::new();
        for ((admission, reply), is_new) in admissions.iter().zip(replies).zip(is_new) {
            let record = match reply {
                Reply::Applied => continue,
                Reply::Found(record) => record,
                Reply::Locked => return Err(Refusal::InProgress.into()),
                _ => return Err(broken_contract().into()),
            };
            match decide(admission.claimant(), &Head::decode(&record.head)?, &record)? {
                Decision::Replay(_) => *is_new = false,
                Decision::InProgress => return Err(Refusal::InProgress.into()),
                Decision::CallerMismatch | Decision::RequestMismatch => {
                    return Err(Refusal::RequestMismatch.into());
                }
                Decision::Unknown { step_held } if step_held || settings.on_unknown == OnUnknown::Hold => {
                    return Err(Error::MayHaveRun(Doubt::Unsettled));
                }
                Decision::Unknown { .. } | Decision::Resume => {
                    let write = done(&admission.id, admission.next_claim(&record)?.1);
                    takeovers
                        .push(Op { id: admission.id, action: Action::TakeOver(record.version(), write) });
                }
            }
        }
        if takeovers.is_empty() {
            return Ok(());
        }
        let replies = apply_in(unit, &takeovers, rivals).await.map_err(Refusal::from)?;
        if replies.iter().all(|reply| *reply == Reply::Applied) {
            Ok(())
        } else {
            Err(Refusal::InProgress.into())
        }
    }
}

/// Events that are marked in a unit of work that is still open.
struct Marks<'a> {
    admissions: Vec<Admission<'a>>,
    is_new: Vec<bool>,
    _busy: Busy,
}

impl Marks<'_> {
    async fn commit(self, unit: impl Transaction) -> Result<Vec<bool>, Error> {
        let committed = commit(unit, None).await;
        self.report(committed.as_ref().map_or_else(outcome_of, |()| Outcome::Success));
        committed.map(|()| self.is_new)
    }

    fn report(&self, outcome_of_new: Outcome) {
        for (admission, is_new) in self.admissions.iter().zip(&self.is_new) {
            admission.report(if *is_new { outcome_of_new } else { Outcome::Replay });
        }
    }
}

fn keep<T>(items: Vec<T>, wanted: Vec<bool>) -> Vec<T> {
    items.into_iter().zip(wanted).filter_map(|(item, wanted)| wanted.then_some(item)).collect()
}
