//! The inbox: each consumer group handles each event once.

use std::time::Duration;

use hashbrown::HashSet;

use super::failure::Failure;
use super::results::answer_of;
use crate::base::{Error, Outcome, Refusal};
use crate::format::Stored;
use crate::format::fingerprint::Fingerprint;
use crate::policy::{INBOX_OPERATION, KeyFormat, OnConflict, OnError, OnUnknown, Policy, PolicyError};
use crate::run::{
    Admission, Attempt, Ending, InTransaction, Leased, NextAction, Performed, Request, Run, apply_in, commit,
    outcome_of, rollback, unexpected_reply,
};
use crate::runtime::{Engine, InFlightGuard, Operation};
use crate::store::{Action, Bytes, Op, Reply, Rivals, Savepoint, Transaction};

const RETENTION: Duration = Duration::from_secs(7 * 24 * 3600);
const MAX_BATCH_EVENTS: usize = 10_000;
/// A record says that its event was handled, and holds no payload.
static HANDLED: Stored = Stored::Value(Bytes::new());

/// Remembers which events a consumer group has handled, from [`Engine::inbox`]. It is cheap to clone.
#[derive(Clone, Debug)]
pub struct Inbox {
    transactional: Operation,
    at_least_once: Operation,
    at_most_once: Operation,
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

    fn of(run: Run<Request<'_>, Result<T, E>>) -> Self {
        match run {
            Run::Replayed(..) => Self::Duplicate,
            Run::Refused(_, Error::NotRun(Refusal::InProgress)) => Self::Busy,
            Run::Refused(_, error) | Run::Ran(_, Err(error)) => Self::Failed(error.widen()),
            Run::Ran(result, Ok(ended)) => {
                answer_of(result, ended).map_or_else(Self::Failed, Self::Processed)
            }
        }
    }
}

impl Engine {
    /// The inbox of a consumer group. `ttl` is its retention, 7 days by default. `policy` and its profile change
    /// that; the defaults do not.
    pub fn inbox(&self, group: &str, policy: Policy) -> Result<Inbox, PolicyError> {
        let place = format!("inbox {group:?}");
        if group.is_empty() {
            return Err(PolicyError::new(place, "the consumer group needs a name"));
        }
        let preset = Policy::new().ttl(RETENTION).on_unknown(OnUnknown::Hold).key_format(KeyFormat::Any);
        let settings = self.0.policies.resolve_without_http(&place, &policy, &preset)?;
        let operation = |on_conflict, on_error, on_unknown| {
            let mut settings = settings.clone();
            (settings.on_conflict, settings.on_error, settings.on_unknown) =
                (on_conflict, on_error, on_unknown);
            Operation::new(self, INBOX_OPERATION, settings)
        };
        Ok(Inbox {
            // Its claim waits for a rival's transaction by itself.
            transactional: operation(OnConflict::Reject, settings.on_error, settings.on_unknown),
            at_least_once: operation(settings.on_conflict, OnError::Release, OnUnknown::Rerun),
            at_most_once: operation(settings.on_conflict, OnError::Hold, OnUnknown::Hold),
            group: group.into(),
        })
    }
}

impl Inbox {
    /// Handles an event under a lease, on any store, where losing its effect is worse than repeating it.
    ///
    /// **After a crash, a panic, cancelling or any error that is not kept, the handler runs again.** A step of it
    /// that was cut off still follows its own `on_unknown`.
    pub async fn handle_at_least_once<T, E: Failure, Fut>(
        &self,
        event_id: &str,
        handler: impl FnOnce(Attempt) -> Fut,
    ) -> Handled<T, E>
    where
        Fut: Future<Output = Result<T, E>>,
    {
        self.handle_leased(&self.at_least_once, event_id, handler).await
    }

    /// Handles an event under a lease, on any store, where repeating its effect is worse than losing it.
    ///
    /// The handler runs again only after an error that releases the key. **After a crash, a panic, cancelling or an
    /// undeclared error, each delivery fails until an operator settles the event.**
    pub async fn handle_at_most_once<T, E: Failure, Fut>(
        &self,
        event_id: &str,
        handler: impl FnOnce(Attempt) -> Fut,
    ) -> Handled<T, E>
    where
        Fut: Future<Output = Result<T, E>>,
    {
        self.handle_leased(&self.at_most_once, event_id, handler).await
    }

    async fn handle_leased<T, E: Failure, Fut>(
        &self,
        operation: &Operation,
        event_id: &str,
        handler: impl FnOnce(Attempt) -> Fut,
    ) -> Handled<T, E>
    where
        Fut: Future<Output = Result<T, E>>,
    {
        let work = |_, (), attempt| async {
            let result = handler(attempt).await;
            let ending = match &result {
                Ok(_) => Ending::Keep(HANDLED.clone()),
                Err(error) => Ending::of_failure(error.verdict(), None, || Stored::Failure(Bytes::new())),
            };
            Performed { ending, unit: Some(()), answer: result }
        };
        Handled::of(operation.run(Leased, self.request(event_id, &Fingerprint::none()), work).await)
    }

    /// Claims an event and handles it inside your transaction. `unit` comes from a SQL store's `join`.
    ///
    /// It waits up to `wait.max_duration` for a rival that has not committed. An error, a panic or cancelling undoes
    /// the claim and the handler's writes; cancelling in its last round trip may leave both.
    pub async fn process<U: Transaction, T, E>(
        &self,
        unit: U,
        event_id: &str,
        handler: impl AsyncFnOnce(&mut U::Connection) -> Result<T, E>,
    ) -> Handled<T, E> {
        let mode = InTransaction::with_result(unit, self.rivals(), &HANDLED);
        let work = |_, mut unit: U, _| async move {
            let result = handler(unit.connection()).await;
            let ending = if result.is_ok() { Ending::Keep(HANDLED.clone()) } else { Ending::Release };
            Performed { ending, unit: Some(unit), answer: result }
        };
        Handled::of(self.transactional.run(mode, self.request(event_id, &Fingerprint::none()), work).await)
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
        unit.forgo_connection();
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

    fn rivals(&self) -> Rivals {
        Rivals::Await(self.transactional.settings().wait.max_duration)
    }

    async fn mark<'a>(
        &'a self,
        unit: &mut impl Transaction,
        requests: &'a [Request<'a>],
    ) -> Result<Marks<'a>, Error> {
        if requests.len() > MAX_BATCH_EVENTS {
            return Err(Refusal::Invalid("a batch has 10,000 events at most; split it".into()).into());
        }
        let operation = &self.transactional;
        unit.verify(operation.engine.store()).map_err(Refusal::from)?;
        let admissions = requests
            .iter()
            .map(|request| Admission::new(operation, request).map(|new| new.with_result(Some(&HANDLED))));
        let mut marks = Marks {
            admissions: admissions.collect::<Result<_, _>>()?,
            is_new: vec![true; requests.len()],
            _in_flight: InFlightGuard::admit(&operation.engine)?,
        };
        let guarded = if operation.settings().enabled { &marks.admissions[..] } else { &[] };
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
        if !admissions.is_empty() {
            self.transactional.engine.0.monitor.require_healthy().map_err(Refusal::from)?;
        }
        let claim = |admission: &Admission<'_>| Op {
            id: admission.id,
            action: Action::Claim(admission.first_claim()),
        };
        let (claims, rivals) = (Vec::from_iter(admissions.iter().map(claim)), self.rivals());
        let replies = apply_in(unit, &claims, rivals).await.map_err(Refusal::from)?;

        let mut takeovers = Vec::new();
        for ((admission, reply), is_new) in admissions.iter().zip(replies).zip(is_new) {
            let record = match reply {
                Reply::Applied => continue,
                Reply::Found(record) => record,
                Reply::Locked => return Err(Refusal::InProgress.into()),
                _ => return Err(unexpected_reply().into()),
            };
            match admission.judge_alone(&record)? {
                NextAction::Replay(_) => *is_new = false,
                NextAction::Wait | NextAction::LookAgain => return Err(Refusal::InProgress.into()),
                NextAction::TakeOver(_, write) => {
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
    _in_flight: InFlightGuard,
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
