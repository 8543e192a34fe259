//! The store's own connections. Of several hosts, it connects to the first that answers as the primary.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::time::{Duration, Instant};

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use onceward::store::{StoreError, StoreErrorKind};
use parking_lot::Mutex;
use tokio::runtime::Handle;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::timeout;
use tokio_postgres::SimpleQueryRow;

use super::session::Session;
use super::settings::{Host, address};
use crate::common::server::{MAX_IDLE_WITHOUT_PING, PING_TIMEOUT};

/// Enough for an engine's lanes, a large write, a sweep and a scan. They are opened only as they are needed. With the
/// spare one there are eight.
const MAX_CONNECTIONS: usize = 7;
/// How long a host is tried alone. A silent one would otherwise use up the engine's timeout at every call.
const NEXT_HOST_DELAY: Duration = Duration::from_millis(500);
/// The driver's buffers never shrink, so a connection that has carried more than this at once is closed.
const MAX_BUFFER_BYTES: usize = 16 << 20;

pub(super) struct ConnectionPool {
    hosts: Vec<Arc<Host>>,
    /// The host that was last reached, which is tried first.
    current: AtomicUsize,
    idle: Mutex<Vec<(Session, Instant)>>,
    permits: Arc<Semaphore>,
    /// The right to one more connection, for [`Session::close`].
    spare: Arc<tokio::sync::Mutex<()>>,
    generation: AtomicU64,
    /// When the server that last answered was started, as the bits of a float.
    server_start: AtomicU64,
}

/// A connection in use. Unless it is handed back it is closed, and counts against the limit until that is done.
pub(super) struct PooledConnection<'a> {
    taken: Option<(Session, OwnedSemaphorePermit)>,
    pool: &'a ConnectionPool,
    is_oversized: bool,
}

impl ConnectionPool {
    pub(super) fn new(hosts: Vec<Host>) -> Self {
        Self {
            hosts: hosts.into_iter().map(Arc::new).collect(),
            current: AtomicUsize::new(0),
            idle: Mutex::default(),
            permits: Arc::new(Semaphore::new(MAX_CONNECTIONS)),
            spare: Arc::default(),
            generation: AtomicU64::new(0),
            server_start: AtomicU64::new(0),
        }
    }

    pub(super) fn host(&self) -> &Host {
        &self.hosts[self.current.load(SeqCst)]
    }

    pub(super) fn generation(&self) -> u64 {
        self.generation.load(SeqCst)
    }

    /// Notes which server gave a reply. Behind a pooler, that can change under an open connection.
    pub(super) fn note_server(&self, started: f64) {
        let last = self.server_start.load(SeqCst);
        if last != started.to_bits() {
            // In this order, whoever finds the new server noted also finds the new generation.
            self.generation.fetch_add(u64::from(last != 0), SeqCst);
            self.server_start.store(started.to_bits(), SeqCst);
        }
    }

    pub(super) async fn acquire(&self) -> Result<PooledConnection<'_>, StoreError> {
        let permit = self.permits.clone().acquire_owned().await.map_err(StoreError::not_applied)?;
        let session = match self.reuse().await {
            Some(session) => session,
            // Boxed, since every batch's future would otherwise have room for it.
            None => Box::pin(self.connect()).await?,
        };
        Ok(PooledConnection { taken: Some((session, permit)), pool: self, is_oversized: false })
    }

    /// Runs a script, which is one transaction, and gives its rows as text.
    pub(super) async fn fetch(&self, script: &str) -> Result<Vec<SimpleQueryRow>, StoreError> {
        let pooled = self.acquire().await?;
        let rows = pooled.session().run(script).await;
        pooled.finish(rows)
    }

    async fn reuse(&self) -> Option<Session> {
        let (session, since) = self.idle.lock().pop()?;
        let is_usable = !session.is_closed()
            && (since.elapsed() < MAX_IDLE_WITHOUT_PING
                || matches!(timeout(PING_TIMEOUT, session.run("")).await, Ok(Ok(_))));
        if !is_usable {
            self.idle.lock().clear();
        }
        is_usable.then_some(session)
    }

    async fn connect(&self) -> Result<Session, StoreError> {
        let (first, count) = (self.current.load(SeqCst), self.hosts.len());
        let mut untried = (0..count).map(|offset| (first + offset) % count);
        let (mut attempts, mut errors) = (FuturesUnordered::new(), Vec::new());
        while errors.len() < count {
            if let Some(index) = untried.next() {
                attempts.push(async move { (index, Session::connect(&self.hosts[index]).await) });
            }
            match timeout(NEXT_HOST_DELAY, attempts.next()).await {
                Ok(Some((index, Ok(session)))) => {
                    self.current.store(index, SeqCst);
                    self.generation.fetch_add(1, SeqCst);
                    return Ok(session);
                }
                Ok(Some((_, Err(error)))) if count == 1 => return Err(error),
                Ok(Some((index, Err(error)))) => errors.push((address(&self.hosts[index].options), error)),
                Ok(None) | Err(_) => {}
            }
        }
        let is_setup = errors.iter().all(|(_, error)| error.kind() == StoreErrorKind::Setup);
        let causes: Vec<_> = errors.iter().map(|(address, error)| format!("{address}: {error}")).collect();
        let kind = if is_setup { StoreErrorKind::Setup } else { StoreErrorKind::NotApplied };
        Err(StoreError::new(kind, causes.join("; ")))
    }
}

impl PooledConnection<'_> {
    pub(super) fn session(&self) -> &Session {
        &self.taken.as_ref().expect("it has its connection until it is dropped").0
    }

    /// Notes the size of a request or a reply.
    pub(super) fn note_size(&mut self, bytes: usize) {
        self.is_oversized |= bytes > MAX_BUFFER_BYTES;
    }

    /// Hands the connection back after a success.
    pub(super) fn finish<T>(mut self, outcome: Result<T, StoreError>) -> Result<T, StoreError> {
        if outcome.is_ok()
            && let Some((session, _permit)) = self.taken.take()
            && !self.is_oversized
        {
            self.pool.idle.lock().push((session, Instant::now()));
        }
        outcome
    }
}

impl Drop for PooledConnection<'_> {
    fn drop(&mut self) {
        let Some((session, permit)) = self.taken.take() else { return };
        // The others lead to the same server, which may have stalled, restarted or become a replica.
        self.pool.idle.lock().clear();
        if let Ok(runtime) = Handle::try_current() {
            let spare = self.pool.spare.clone();
            runtime.spawn(async move {
                session.close(&spare).await;
                drop(permit);
            });
        }
    }
}
