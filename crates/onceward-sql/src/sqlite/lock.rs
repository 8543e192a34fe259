//! Waits for the write lock on an application's connection, whatever its own `busy_timeout`.

use std::time::{Duration, Instant};

use futures_util::FutureExt;
use sqlx::{AssertSqlSafe, Executor, Row, SqliteConnection};

/// How long one try occupies the connection's thread, which nothing can cancel.
const ATTEMPT_TIMEOUT: Duration = Duration::from_millis(50);
/// Plain `SQLITE_BUSY`, and its form during another connection's recovery. A stale snapshot has a code of its own.
const BUSY_CODES: [&str; 2] = ["5", "261"];

/// Runs `write` until it gets the lock, and says whether it did within `wait`.
pub(super) async fn take(
    connection: &mut SqliteConnection,
    write: &str,
    wait: Duration,
) -> sqlx::Result<bool> {
    let started = Instant::now();
    let millis = connection.fetch_one("PRAGMA busy_timeout").await?.try_get(0)?;
    let borrowed = RestoreTimeout { connection, millis };
    loop {
        let millis = wait.saturating_sub(started.elapsed()).min(ATTEMPT_TIMEOUT).as_millis();
        let script = AssertSqlSafe(format!("PRAGMA busy_timeout = {millis}; {write}"));
        match borrowed.connection.execute(script).await {
            Err(sqlx::Error::Database(error))
                if error.code().is_some_and(|code| BUSY_CODES.contains(&&*code)) => {}
            outcome => return outcome.map(|_| true),
        }
        if started.elapsed() >= wait {
            return Ok(false);
        }
        // In a transaction that has read, SQLite does not wait at all.
        tokio::time::sleep(Duration::from_millis(2)).await;
    }
}

/// Puts the connection's own timeout back, also when the wait is cancelled.
struct RestoreTimeout<'c> {
    connection: &'c mut SqliteConnection,
    millis: i64,
}

impl Drop for RestoreTimeout<'_> {
    fn drop(&mut self) {
        // One poll hands the statement to the connection's thread.
        let restore = AssertSqlSafe(format!("PRAGMA busy_timeout = {}", self.millis));
        _ = self.connection.execute(restore).now_or_never();
    }
}
