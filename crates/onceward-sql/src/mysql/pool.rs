//! The store's own connections. sqlx's pool would cost two pings a batch.
//!
//! A commit that waits for a replica keeps its session on the server after the client has closed the connection. So a
//! connection that is given up while it writes counts until the server shows that its session has ended.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use onceward::store::{StoreError, StoreErrorKind};
use parking_lot::Mutex;
use sqlx::mysql::MySqlConnectOptions;
use sqlx::{AssertSqlSafe, ConnectOptions, Connection, Executor, MySqlConnection, Row};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::timeout;

use super::error::{connect_failure, failure};
use super::script::first_number;
use crate::common::error::not_applied;
use crate::common::server::{MAX_IDLE_WITHOUT_PING, PING_TIMEOUT};

/// Enough for an engine's lanes, a large write, a sweep and a scan. They are opened only as they are needed.
const MAX_CONNECTIONS: usize = 8;
/// The others serve replays while commits hang, and find out when that is over.
const MAX_WRITERS: usize = 6;

/// READ COMMITTED takes no gap locks. The timeouts free the locks of a call that was dropped or cut off.
const SESSION: &str = "SET SESSION TRANSACTION ISOLATION LEVEL READ COMMITTED;
    SET autocommit = 1, completion_type = 0, innodb_lock_wait_timeout = 1, lock_wait_timeout = 5, wait_timeout = 60,
    sql_mode = 'STRICT_ALL_TABLES,NO_ENGINE_SUBSTITUTION';
    SELECT CAST(CONNECTION_ID() AS UNSIGNED); SHOW VARIABLES LIKE 'wsrep_on'";

/// Reads and transactions wait for what other nodes have committed. A `COMMIT` that lost is not tried again, which
/// would succeed with nothing to commit.
const GALERA_SESSION: &str = "SET wsrep_sync_wait = 1, wsrep_retry_autocommit = 0";

pub(super) struct ConnectionPool {
    options: MySqlConnectOptions,
    connect_timeout: Duration,
    idle: Mutex<Vec<(Session, Instant)>>,
    abandoned: Mutex<Vec<Abandoned>>,
    permits: Arc<Semaphore>,
    write_permits: Arc<Semaphore>,
    generation: AtomicU64,
}

struct Session {
    connection: MySqlConnection,
    id: u64,
}

/// A session that may still be committing.
struct Abandoned {
    id: u64,
    _permits: Vec<OwnedSemaphorePermit>,
}

/// A connection in use. Unless it is handed back it is closed, so none is reused in mid-conversation.
pub(super) struct PooledConnection<'a> {
    // Fields drop in order, so the connection is closed before another can take its place.
    session: Session,
    slot: Slot<'a>,
}

/// A connection's place in the count.
struct Slot<'a> {
    pool: &'a ConnectionPool,
    permits: Vec<OwnedSemaphorePermit>,
    /// The session's id, once it may write.
    writer: Option<u64>,
}

impl ConnectionPool {
    pub(super) fn new(options: MySqlConnectOptions, connect_timeout: Duration) -> Self {
        Self {
            // A statement's text can hold users' results.
            options: options.disable_statement_logging(),
            connect_timeout,
            idle: Mutex::default(),
            abandoned: Mutex::default(),
            permits: Arc::new(Semaphore::new(MAX_CONNECTIONS)),
            write_permits: Arc::new(Semaphore::new(MAX_WRITERS)),
            generation: AtomicU64::new(0),
        }
    }

    /// How many connections it has opened.
    pub(super) fn generation(&self) -> u64 {
        self.generation.load(Ordering::SeqCst)
    }

    pub(super) async fn acquire(&self) -> Result<PooledConnection<'_>, StoreError> {
        let permit = self.permits.clone().acquire_owned().await.map_err(StoreError::not_applied)?;
        let session = match self.reuse().await {
            Some(session) => session,
            None => match timeout(self.connect_timeout, self.connect()).await {
                Ok(Ok(session)) => session,
                Ok(Err(error)) if error.kind() == StoreErrorKind::Setup => return Err(error),
                Ok(Err(error)) => return Err(not_applied(error)),
                Err(_) => {
                    let seconds = self.connect_timeout.as_secs();
                    return Err(StoreError::not_applied(format!("MySQL: no connection within {seconds} s")));
                }
            },
        };
        Ok(PooledConnection { session, slot: Slot { pool: self, permits: vec![permit], writer: None } })
    }

    async fn reuse(&self) -> Option<Session> {
        let (mut session, since) = self.idle.lock().pop()?;
        if since.elapsed() < MAX_IDLE_WITHOUT_PING
            || matches!(timeout(PING_TIMEOUT, session.connection.ping()).await, Ok(Ok(())))
        {
            return Some(session);
        }
        self.idle.lock().clear();
        None
    }

    async fn connect(&self) -> Result<Session, StoreError> {
        let mut connection = self.options.connect().await.map_err(connect_failure)?;
        let rows = connection.fetch_all(SESSION).await.map_err(failure)?;
        if rows.get(1).is_some_and(|wsrep_on| matches!(wsrep_on.try_get_unchecked(1), Ok("ON"))) {
            connection.execute(GALERA_SESSION).await.map_err(failure)?;
        }
        let id = first_number(&rows).map_err(failure)?;
        self.generation.fetch_add(1, Ordering::SeqCst);
        Ok(Session { connection, id })
    }

    /// Frees the places of the abandoned sessions that run no statement any more.
    async fn forget_ended(&self, connection: &mut MySqlConnection) -> sqlx::Result<()> {
        let mut ended: Vec<_> = self.abandoned.lock().iter().map(|session| session.id).collect();
        if ended.is_empty() {
            return Ok(());
        }
        // Every role sees its own sessions. After a restart the ids are given out anew, to this session too.
        let query = format!(
            "SELECT CAST(ID AS UNSIGNED) FROM information_schema.PROCESSLIST \
             WHERE ID IN ({}) AND ID <> CONNECTION_ID() AND COMMAND IN ('Query', 'Killed')",
            ended.iter().map(u64::to_string).collect::<Vec<_>>().join(",")
        );
        let running = match connection.fetch_all(AssertSqlSafe(query)).await {
            // A proxy that has no such list must not stop all writes for good.
            Err(sqlx::Error::Database(_)) => Vec::new(),
            rows => rows?.iter().map(|row| row.try_get(0)).collect::<sqlx::Result<Vec<u64>>>()?,
        };
        ended.retain(|id| !running.contains(id));
        self.abandoned.lock().retain(|session| !ended.contains(&session.id));
        Ok(())
    }
}

impl PooledConnection<'_> {
    pub(super) fn connection(&mut self) -> &mut MySqlConnection {
        &mut self.session.connection
    }

    /// Must be called before the connection writes. It fails while too many commits hang.
    pub(super) async fn start_writing(&mut self) -> Result<(), StoreError> {
        if self.slot.writer.is_some() {
            return Ok(());
        }
        let pool = self.slot.pool;
        let asked = pool.forget_ended(self.connection()).await;
        asked.map_err(|error| not_applied(failure(error)))?;
        if pool.abandoned.lock().len() >= MAX_WRITERS {
            return Err(StoreError::not_applied(format!(
                "MySQL has not finished {MAX_WRITERS} earlier commits, so nothing more is written: \
                 is a semi-synchronous replica away?"
            )));
        }
        let permit = pool.write_permits.clone().acquire_owned().await;
        self.slot.permits.push(permit.map_err(StoreError::not_applied)?);
        self.slot.writer = Some(self.session.id);
        Ok(())
    }

    /// Hands the connection back after a success. After an error all are closed: the others lead to the same server,
    /// which may have restarted or become a replica.
    pub(super) fn finish<T>(self, outcome: Result<T, StoreError>) -> Result<T, StoreError> {
        let Self { mut session, mut slot } = self;
        if outcome.is_ok() {
            session.connection.shrink_buffers();
            slot.pool.idle.lock().push((session, Instant::now()));
            slot.writer = None;
        } else {
            drop(session);
            slot.pool.idle.lock().clear();
        }
        outcome
    }
}

impl Drop for Slot<'_> {
    fn drop(&mut self) {
        if let Some(id) = self.writer {
            self.pool.abandoned.lock().push(Abandoned { id, _permits: std::mem::take(&mut self.permits) });
        }
    }
}
