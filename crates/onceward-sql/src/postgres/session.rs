//! One of the store's own connections. It detects a commit that the synchronous standby has not confirmed.

use std::future::poll_fn;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use onceward::store::{Owner, StoreError};
use tokio::sync::Mutex;
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};
use tokio_postgres::types::{ToSql, Type};
use tokio_postgres::{AsyncMessage, Client, Row, SimpleQueryMessage, SimpleQueryRow};

use super::error::{connect_failure, failure};
use super::settings::Host;

/// How long a commit that nobody awaits may go on before it is cancelled. The pause doubles with each try.
const MIN_BACKOFF: Duration = Duration::from_millis(100);
const MAX_BACKOFF: Duration = Duration::from_secs(2);
const CANCEL_TIMEOUT: Duration = Duration::from_secs(5);

/// The server's function that warns when a commit stops waiting for its standby. The warning has no code of its own,
/// and its text is translated.
const STANDBY_WAIT: &str = "SyncRepWaitForLSN";

type Argument<'a> = (&'a (dyn ToSql + Sync), Type);

pub(super) struct Session {
    client: Client,
    /// The task that reads and writes the socket. Dropping the set aborts it, which closes the socket.
    driver: JoinSet<()>,
    host: Arc<Host>,
    /// A comment that starts each of its statements, by which their backend is found, also behind a pooler.
    tag: String,
    unconfirmed: Arc<AtomicBool>,
}

impl Session {
    pub(super) async fn connect(host: &Arc<Host>) -> Result<Self, StoreError> {
        // The driver's own limit covers neither TLS nor the login.
        let limit = host.config.get_connect_timeout().copied().unwrap_or(Duration::MAX);
        let (client, mut connection) = timeout(limit, host.config.connect(host.tls.connector.clone()))
            .await
            .map_err(|_| StoreError::not_applied(format!("PostgreSQL: no connection within {limit:?}")))?
            .map_err(connect_failure)?;
        let unconfirmed = Arc::new(AtomicBool::new(false));
        let flag = unconfirmed.clone();
        let mut driver = JoinSet::new();
        driver.spawn(async move {
            // A notice is seen here before the reply that follows it is handed on.
            while let Some(Ok(message)) = poll_fn(|context| connection.poll_message(context)).await {
                if matches!(message, AsyncMessage::Notice(notice) if notice.routine() == Some(STANDBY_WAIT)) {
                    flag.store(true, Ordering::SeqCst);
                }
            }
        });
        let tag = format!("/* onceward {} */", hex::encode(Owner::random().0));
        Ok(Self { client, driver, host: host.clone(), tag, unconfirmed })
    }

    pub(super) fn is_closed(&self) -> bool {
        self.client.is_closed()
    }

    /// Runs an unnamed statement. It is sent in one piece, which no pooler can split between backends.
    pub(super) async fn query(
        &self,
        statement: &str,
        arguments: &[Argument<'_>],
    ) -> Result<Vec<Row>, StoreError> {
        let rows = self.client.query_typed(&format!("{} {statement}", self.tag), arguments).await;
        self.confirmed(rows)
    }

    /// Runs a script, and gives its rows as text.
    pub(super) async fn run(&self, script: &str) -> Result<Vec<SimpleQueryRow>, StoreError> {
        let messages = self.client.simple_query(&format!("{} {script}", self.tag)).await;
        let rows = self.confirmed(messages)?.into_iter().filter_map(|message| match message {
            SimpleQueryMessage::Row(row) => Some(row),
            _ => None,
        });
        Ok(rows.collect())
    }

    /// A commit reports success also when its wait for the synchronous standby was cancelled.
    fn confirmed<T>(&self, outcome: Result<T, tokio_postgres::Error>) -> Result<T, StoreError> {
        if self.unconfirmed.load(Ordering::SeqCst) {
            return Err(StoreError::uncertain(
                "PostgreSQL: the synchronous standby has not confirmed the write",
            ));
        }
        outcome.map_err(failure)
    }

    /// Returns once the server has answered all that was sent, or the connection has broken. Closing the socket would
    /// not do: a backend that waits for a standby does not notice, and keeps its slot. So that wait is cancelled, on a
    /// connection that only the holder of `spare` may open.
    pub(super) async fn close(self, spare: &Mutex<()>) {
        let Self { client, mut driver, host, tag, .. } = self;
        // With no client left, the driver ends after the last reply.
        drop(client);
        let cancelling = async {
            let mut pause = MIN_BACKOFF;
            loop {
                sleep(pause).await;
                let _spare = spare.lock().await;
                if let Ok(Err(error)) = timeout(CANCEL_TIMEOUT, cancel_standby_wait(&host, &tag)).await {
                    tracing::debug!(%error, "can't look for a commit that waits for the standby");
                }
                pause = (pause * 2).min(MAX_BACKOFF);
            }
        };
        tokio::select! {
            _ = driver.join_next() => {}
            () = cancelling => {}
        }
    }
}

/// The protocol's own request to cancel is no use here: PgBouncer 1.18 drops it, or crashes on it.
async fn cancel_standby_wait(host: &Arc<Host>, tag: &str) -> Result<(), StoreError> {
    let statement = "SELECT pg_cancel_backend(pid) FROM pg_stat_activity \
                     WHERE wait_event = 'SyncRep' AND starts_with(query, $1)";
    Session::connect(host).await?.query(statement, &[(&tag, Type::TEXT)]).await.map(drop)
}
