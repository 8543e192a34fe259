//! One typed call of an operation.

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::codec::{Encoder, conclude, restore};
use crate::raw::{Compare, Ending, Recover, Request, Start, Stored, TransactionClaim};
use crate::store::{BoxFuture, Database, Transaction};
use crate::{
    Attempt, BoxError, Codec, Doubt, Error, Failure, Fingerprint, Json, Operation, Recovery, Refusal,
    Unsettled,
};

pub(crate) type Hook<'a, T> =
    Box<dyn Fn(Unsettled) -> BoxFuture<'a, Result<Recovery<T>, BoxError>> + Send + Sync + 'a>;

/// A call of an [`Operation`] under one key, whose result is a `T`.
#[must_use = "a call does nothing until it is run"]
pub struct Call<'a, T, C = Json> {
    operation: &'a Operation,
    key: &'a str,
    scope: Option<&'a [u8]>,
    fingerprint: Result<Fingerprint, Refusal>,
    compare: Option<Box<Compare<'a>>>,
    recover: Option<Hook<'a, T>>,
    codec: C,
}

impl<'a, T> Call<'a, T> {
    pub(crate) fn new(operation: &'a Operation, key: &'a str) -> Self {
        let fingerprint = Ok(Fingerprint::none());
        Self { operation, key, scope: None, fingerprint, compare: None, recover: None, codec: Json }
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
        let recover = self.encoding_hook();
        let lease = match self.operation.begin(&self.request(&recover)?).await.map_err(Error::widen)? {
            Start::Run(lease) => lease,
            Start::Replay(stored) => return restore(&stored, &self.codec),
        };
        let result = lease.attempt().perform(operation(lease.attempt().clone())).await;
        let (ending, answer) = conclude(result, &Encoder(&self.codec, self.operation));
        match (lease.end(ending).await, answer) {
            (true, answer) | (false, answer @ Err(Error::MayHaveRun(_))) => answer,
            (false, _) => Err(Error::MayHaveRun(Doubt::Unsettled)),
        }
    }

    /// Runs `operation` inside a transaction that you own and will commit, so that the claim, its writes and its
    /// result stand or fall together. `unit` comes from a SQL store's `join`.
    ///
    /// An error that is not kept, a panic or cancelling leaves your transaction as it was before the call; cancelling
    /// in its last round trip may leave both writes and result. After [`Refusal::Restart`], roll it back and run it
    /// again.
    pub async fn run_in<U: Transaction, E: Failure>(
        self,
        unit: U,
        operation: impl AsyncFnOnce(&mut U::Connection, Attempt) -> Result<T, E>,
    ) -> Result<T, Error<E>> {
        let recover = self.encoding_hook();
        let start = self.operation.begin_in(unit, &self.request(&recover)?).await.map_err(Error::widen)?;
        self.transact(start, operation).await
    }

    /// Runs `operation` in a transaction that this call begins on `database` and commits with the result. An error
    /// that is not kept, a panic or cancelling rolls all back; cancelling during the commit leaves all or nothing.
    pub async fn run_on<D: Database, E: Failure>(
        self,
        database: &D,
        operation: impl AsyncFnOnce(&mut <D::Transaction as Transaction>::Connection, Attempt) -> Result<T, E>,
    ) -> Result<T, Error<E>> {
        let recover = self.encoding_hook();
        let start =
            self.operation.begin_on(database, &self.request(&recover)?).await.map_err(Error::widen)?;
        self.transact(start, operation).await
    }

    async fn transact<U: Transaction, E: Failure>(
        &self,
        start: Start<(TransactionClaim, U)>,
        operation: impl AsyncFnOnce(&mut U::Connection, Attempt) -> Result<T, E>,
    ) -> Result<T, Error<E>> {
        let (claim, mut unit) = match start {
            Start::Run(claimed) => claimed,
            Start::Replay(stored) => return restore(&stored, &self.codec),
        };
        let attempt = claim.attempt();
        let result = attempt.perform(operation(unit.connection(), attempt.clone())).await;
        let (ending, answer) = match conclude(result, &Encoder(&self.codec, self.operation)) {
            // What is rolled back is known not to have happened.
            (_, Err(Error::MayHaveRun(Doubt::Reported(error)))) => {
                (Ending::Release, Err(Error::Failed(error)))
            }
            concluded => concluded,
        };
        claim.end(unit, ending).await.map_err(Error::widen)?;
        answer
    }

    fn request<'r>(
        &'r self,
        recover: &'r Option<EncodingHook<'_, '_, T, C>>,
    ) -> Result<Request<'r>, Refusal> {
        Ok(Request {
            scope: self.scope,
            compare: self.compare.as_deref().map(|compare| compare as &Compare<'r>),
            recover: recover.as_ref().map(|hook| hook as &dyn Recover),
            ..Request::new(self.key, self.fingerprint.as_ref().map_err(Refusal::clone)?)
        })
    }

    fn encoding_hook(&self) -> Option<EncodingHook<'_, 'a, T, C>> {
        self.recover.as_ref().map(|hook| EncodingHook(hook, Encoder(&self.codec, self.operation)))
    }
}

/// A typed recover hook, and how to encode its result.
pub(crate) struct EncodingHook<'r, 'a, T, C>(pub(crate) &'r Hook<'a, T>, pub(crate) Encoder<'r, C>);

impl<T: Serialize, C: Codec> Recover for EncodingHook<'_, '_, T, C> {
    fn recover(&self, attempt: Unsettled) -> BoxFuture<'_, Result<Recovery<Stored>, BoxError>> {
        Box::pin(async move { Ok(self.0(attempt).await?.map(|value| self.1.value(&value))) })
    }
}
