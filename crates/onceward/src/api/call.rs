//! Typed calls: the entry point for functions.

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::codec::{Codec, Json};
use super::failure::Failure;
use super::results::{Encoder, answer_of, ending_of, restore};
use crate::base::{BoxError, Error, Refusal};
use crate::format::Stored;
use crate::format::fingerprint::Fingerprint;
use crate::policy::{Policy, PolicyError, check_unreserved};
use crate::run::{
    Attempt, Compare, InTransaction, Leased, Mode, OnDatabase, Performed, Recover, Recovery, Request, Run,
    UnitOf, Unsettled,
};
use crate::runtime::{Engine, Operation};
use crate::store::{BoxFuture, Database, Transaction};

pub(crate) type Hook<'a, T> =
    Box<dyn Fn(Unsettled) -> BoxFuture<'a, Result<Recovery<T>, BoxError>> + Send + Sync + 'a>;

/// A call of an [`Operation`] under one key, whose result is a `T`.
#[must_use = "a call does nothing until it is run"]
pub struct Call<'a, T, C = Json> {
    operation: &'a Operation,
    key: &'a str,
    scope: Option<&'a [u8]>,
    fingerprint: Result<Fingerprint, Refusal>,
    compare: Option<Box<dyn Compare + Send + 'a>>,
    recover: Option<Hook<'a, T>>,
    codec: C,
}

impl Engine {
    /// An operation with a key space of its own, and `policy` over its profile and the defaults. Make it once, at
    /// start-up. Its name is part of each record's identity, so a new name forgets all its keys. The names `http`,
    /// `inbox` and `step` are reserved, and a setting that applies only to HTTP is an error.
    pub fn operation(&self, name: &str, policy: Policy) -> Result<Operation, PolicyError> {
        let place = format!("operation {name:?}");
        check_unreserved(name).map_err(|problem| PolicyError::new(&place, problem))?;
        let settings = self.0.policies.resolve_without_http(&place, &policy, &Policy::new())?;
        Ok(Operation::new(self, name, settings))
    }

    /// Runs `operation` once for `key`, as the operation named `default`. See [`Call::run`](crate::Call::run).
    pub async fn run<T, E, Fut>(
        &self,
        key: &str,
        fingerprint: Fingerprint,
        operation: impl FnOnce(Attempt) -> Fut,
    ) -> Result<T, Error<E>>
    where
        T: Serialize + DeserializeOwned,
        E: Failure,
        Fut: Future<Output = Result<T, E>>,
    {
        let default = Operation { engine: self.clone(), config: self.0.default_config.clone() };
        default.call(key).fingerprint(fingerprint).run(operation).await
    }
}

impl Operation {
    /// Starts a call under `key`, which has 1 to 1,024 bytes.
    pub fn call<'a, T>(&'a self, key: &'a str) -> Call<'a, T> {
        let fingerprint = Ok(Fingerprint::none());
        Call { operation: self, key, scope: None, fingerprint, compare: None, recover: None, codec: Json }
    }
}

impl<'a, T, C: Codec> Call<'a, T, C> {
    /// Gives this caller a key space of their own. An empty scope refuses the call.
    pub fn scope(self, scope: &'a (impl AsRef<[u8]> + ?Sized)) -> Self {
        Self { scope: Some(scope.as_ref()), ..self }
    }

    /// Refuses a call that reuses the key with other arguments. They count as in [`Fingerprint::of`], less what
    /// `fingerprint.include` or `exclude` leaves out.
    pub fn arguments(self, arguments: &(impl Serialize + ?Sized)) -> Self {
        Self { fingerprint: self.operation.fingerprint_of(arguments), ..self }
    }

    /// Refuses a call that reuses the key with another fingerprint.
    pub fn fingerprint(self, fingerprint: Fingerprint) -> Self {
        if self.operation.settings().fingerprint.enabled {
            Self { fingerprint: Ok(fingerprint), ..self }
        } else {
            self
        }
    }

    /// Replaces the comparison. `same` is given the stored fingerprint and this call's.
    pub fn compare(self, same: impl Fn(&Fingerprint, &Fingerprint) -> bool + Send + Sync + 'a) -> Self {
        Self { compare: Some(Box::new(same)), ..self }
    }

    /// Asks `hook` when an earlier attempt's outcome is unknown. One that fails, panics or takes longer than
    /// `recover_timeout` can't tell. Of many retries that are told to run, one does.
    pub fn recover<Fut>(self, hook: impl Fn(Unsettled) -> Fut + Send + Sync + 'a) -> Self
    where
        Fut: Future<Output = Result<Recovery<T>, BoxError>> + Send + 'a,
    {
        Self { recover: Some(Box::new(move |question| Box::pin(hook(question)))), ..self }
    }

    /// Stores the result with this codec in place of JSON.
    pub fn codec<Other: Codec>(self, codec: Other) -> Call<'a, T, Other> {
        let Self { operation, key, scope, fingerprint, compare, recover, .. } = self;
        Call { operation, key, scope, fingerprint, compare, recover, codec }
    }
}

impl<'a, T: Serialize + DeserializeOwned, C: Codec> Call<'a, T, C> {
    /// Runs `operation` under a lease, unless the key has run before.
    ///
    /// Cancelling it while `operation` runs makes the outcome unknown, and so does a panic. Before that point
    /// cancelling takes the claim back, and after it the result is still recorded.
    pub async fn run<E: Failure, Fut>(self, operation: impl FnOnce(Attempt) -> Fut) -> Result<T, Error<E>>
    where
        Fut: Future<Output = Result<T, E>>,
    {
        self.run_as(Leased, async move |(), attempt| ((), operation(attempt).await)).await
    }

    /// Runs `operation` inside a transaction that you own and will commit, so that the claim, its writes and its
    /// result stand or fall together. `unit` comes from a SQL store's `join`.
    ///
    /// An error, a panic or cancelling undoes the operation's writes, unless the error's verdict is
    /// [`Commit`](crate::Verdict::Commit); an error that is kept is still recorded. Cancelling in its last round trip
    /// may leave both writes and result. After [`Refusal::Restart`], roll your transaction back and run it again.
    pub async fn run_in<U: Transaction, E: Failure>(
        self,
        unit: U,
        operation: impl AsyncFnOnce(&mut U::Connection, Attempt) -> Result<T, E>,
    ) -> Result<T, Error<E>> {
        self.run_as(InTransaction::new(unit), |unit, attempt| lend(unit, attempt, operation)).await
    }

    /// Runs `operation` in a transaction that this call begins on `database` and commits with the result. An error,
    /// a panic or cancelling rolls its writes back, as in [`run_in`](Self::run_in). Cancelling during the commit leaves
    /// all or nothing.
    pub async fn run_on<D: Database, E: Failure>(
        self,
        database: &D,
        operation: impl AsyncFnOnce(&mut <D::Transaction as Transaction>::Connection, Attempt) -> Result<T, E>,
    ) -> Result<T, Error<E>> {
        self.run_as(OnDatabase(database), |unit, attempt| lend(unit, attempt, operation)).await
    }

    async fn run_as<M: Mode, E: Failure, Fut>(
        &self,
        mode: M,
        operation: impl FnOnce(UnitOf<M>, Attempt) -> Fut,
    ) -> Result<T, Error<E>>
    where
        Fut: Future<Output = (UnitOf<M>, Result<T, E>)>,
    {
        let encoder = Encoder(&self.codec, self.operation);
        let recover =
            self.recover.as_ref().map(|hook| EncodingHook(hook, Encoder(&self.codec, self.operation)));
        let plain = Request::new(self.key, self.fingerprint.as_ref().map_err(Refusal::clone)?);
        let request = Request {
            scope: self.scope,
            compare: self.compare.as_deref().map_or(plain.compare, |compare| compare as &dyn Compare),
            recover: recover.as_ref().map(|hook| hook as &dyn Recover),
            ..plain
        };
        let work = |_, unit, attempt| async {
            let (unit, result) = operation(unit, attempt).await;
            Performed { ending: ending_of(&result, &encoder), unit: Some(unit), answer: result }
        };
        match self.operation.run(mode, request, work).await {
            Run::Replayed(_, stored) => restore(&stored, &self.codec),
            Run::Refused(_, error) | Run::Ran(_, Err(error)) => Err(error.widen()),
            Run::Ran(result, Ok(ended)) => answer_of(result, ended),
        }
    }
}

/// Lends the unit's connection to `operation`.
async fn lend<U: Transaction, R>(
    mut unit: U,
    attempt: Attempt,
    operation: impl AsyncFnOnce(&mut U::Connection, Attempt) -> R,
) -> (U, R) {
    let result = operation(unit.connection(), attempt).await;
    (unit, result)
}

/// A typed recover hook, and how to encode its result.
pub(crate) struct EncodingHook<'r, 'a, T, C>(pub(crate) &'r Hook<'a, T>, pub(crate) Encoder<'r, C>);

impl<T: Serialize, C: Codec> Recover for EncodingHook<'_, '_, T, C> {
    fn recover(&self, attempt: Unsettled) -> BoxFuture<'_, Result<Recovery<Stored>, BoxError>> {
        Box::pin(async move { Ok(self.0(attempt).await?.map(|value| self.1.value(&value))) })
    }
}
