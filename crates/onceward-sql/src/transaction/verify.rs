//! Checks that an engine's store and its transactions keep their records in one table.
//!
//! One database can have many addresses, so locations that differ prove nothing. A probe decides then: a record is
//! written through the engine's store, and looked for through the pool and through the store that the pool was given to.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use onceward::store::{Action, Op, Owner, RecordId, Reply, Store, StoreError, StoreErrorKind, Write};
use parking_lot::Mutex;
use sqlx::Pool;

use super::dialect::Dialect;
use crate::common::error::not_applied;

/// How long a probe's record lasts if it is not deleted. It outlasts the wait for a pooled connection.
const PROBE_LEASE: Duration = Duration::from_secs(300);
/// A mismatch is not remembered for ever, since a node that lags or a proxy that is being moved looks the same.
const MISMATCH_TTL: Duration = Duration::from_secs(1);

/// The outcome of a check, and when it was made.
type Checked = (Result<(), StoreError>, Instant);

/// Verifies engines' stores against one pool, and remembers the outcomes by location.
pub(super) struct Verifier {
    pool_location: String,
    outcomes: Mutex<HashMap<String, Checked>>,
    /// Lets a crowd of first calls share one probe.
    probing: tokio::sync::Mutex<()>,
}

impl Verifier {
    pub(super) fn new<S: Dialect>(store: &S, pool: &Pool<S::Db>) -> Self {
        let (location, pool_location) = (store.location(), store.location_through(&pool.connect_options()));
        let known = (location == pool_location).then(|| (location, (Ok(()), Instant::now())));
        Self { pool_location, outcomes: Mutex::new(known.into_iter().collect()), probing: Default::default() }
    }

    pub(super) async fn verify<S: Dialect>(
        &self,
        engine_store: &dyn Store,
        store: &S,
        pool: &Pool<S::Db>,
    ) -> Result<(), StoreError> {
        let location = engine_store.location();
        if let Some(outcome) = self.known(&location) {
            return outcome;
        }
        let _probing = self.probing.lock().await;
        if let Some(outcome) = self.known(&location) {
            return outcome;
        }
        // Boxed, since every call's future would otherwise have room for it.
        let outcome = match Box::pin(self.probe(engine_store, store, pool)).await {
            Err(error) if error.kind() != StoreErrorKind::Setup => return Err(not_applied(error)),
            outcome => outcome,
        };
        self.outcomes.lock().insert(location, (outcome.clone(), Instant::now()));
        outcome
    }

    fn known(&self, location: &str) -> Option<Result<(), StoreError>> {
        let outcomes = self.outcomes.lock();
        let (outcome, since) = outcomes.get(location)?;
        (outcome.is_ok() || since.elapsed() < MISMATCH_TTL).then(|| outcome.clone())
    }

    async fn probe<S: Dialect>(
        &self,
        engine_store: &dyn Store,
        store: &S,
        pool: &Pool<S::Db>,
    ) -> Result<(), StoreError> {
        let (owner, random) = (Owner::random(), [Owner::random().0, Owner::random().0]);
        let id = RecordId(std::array::from_fn(|at| random.as_flattened()[at]));
        let keep = Duration::from_millis(1);
        let write = Write { owner, head: "probe".into(), result: None, lease: PROBE_LEASE, keep };
        if engine_store.apply(&[Op { id, action: Action::Claim(write) }]).await? != [Reply::Applied] {
            return Err(StoreError::not_applied("the store did not take the record that tells where it is"));
        }
        let outcome = self.find(id, &engine_store.location(), store, pool).await;
        // If this fails, the record expires.
        _ = engine_store.apply(&[Op { id, action: Action::Release(owner) }]).await;
        outcome
    }

    /// Fails unless the store and the pool both see the record that was written at `written_at`.
    async fn find<S: Dialect>(
        &self,
        id: RecordId,
        written_at: &str,
        store: &S,
        pool: &Pool<S::Db>,
    ) -> Result<(), StoreError> {
        if !matches!(store.apply(&[Op { id, action: Action::Read }]).await?[..], [Reply::Found(_)]) {
            return Err(other_store(written_at, &store.location()));
        }
        let mut connection = pool.acquire().await.map_err(|error| not_applied(S::failure(error)))?;
        let cause = match store.contains(&mut connection, id).await {
            Ok(true) => return Ok(()),
            Ok(false) => String::new(),
            Err(error) if error.kind() == StoreErrorKind::Setup => format!(" ({error})"),
            Err(error) => return Err(error),
        };
        Err(StoreError::setup(format!(
            "the engine keeps its records in {written_at}, but the pool leads to {}, which does not show them{cause}: \
             open the store on the pool's database, as `from_pool` does",
            self.pool_location
        )))
    }
}

pub(super) fn other_store(engine_location: &str, location: &str) -> StoreError {
    StoreError::setup(format!(
        "the engine keeps its records in {engine_location}, but this transaction would write them to {location}: \
         build the engine on the store whose `database` or `join` you call"
    ))
}
