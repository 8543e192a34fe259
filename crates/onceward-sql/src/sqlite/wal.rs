//! Checkpoints beside the writer, and a bound on the write-ahead log.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use onceward::store::StoreError;
use rusqlite::Connection;

use super::file::failure;
use super::worker::Worker;

/// About how many pages are written between two checkpoints.
const CHECKPOINT_PAGES: usize = 2_000;
/// From this many pages on, the log is started afresh.
const MAX_LOG_PAGES: i64 = 16_000;
/// How long a restart waits for readers that still use the log.
const READER_TIMEOUT: Duration = Duration::from_millis(50);

/// Copies the log to the database on a thread of its own.
///
/// SQLite reuses the log only if a write finds all of it copied, which never happens while writes follow each other
/// closely. So once the log is long, the writer pauses while the little that is left is copied.
pub(super) struct Checkpoints {
    worker: Worker<Connection>,
    pages: usize,
    running: Arc<AtomicBool>,
    long: Arc<AtomicBool>,
}

impl Checkpoints {
    pub(super) fn start(connection: Connection) -> Result<Self, StoreError> {
        connection.busy_timeout(READER_TIMEOUT).map_err(failure)?;
        let worker = Worker::spawn("onceward-wal", connection)?;
        Ok(Self { worker, pages: 0, running: Arc::default(), long: Arc::default() })
    }

    /// Notes a commit of this many rows and bytes.
    pub(super) fn wrote(&mut self, rows: usize, bytes: usize) {
        if rows > 0 {
            self.pages += 3 + rows + bytes / 4096;
        }
    }

    /// Copies all of the log and gives its space back. It fails if a reader still uses the log, or the database has no
    /// room to grow.
    pub(super) fn truncate(&mut self) -> bool {
        self.pages = 0;
        let truncate =
            |db: &mut Connection| db.query_row("PRAGMA wal_checkpoint(TRUNCATE)", [], |row| row.get(0));
        // The first column says whether the checkpoint was blocked.
        matches!(self.worker.run_blocking(truncate), Some(Ok(false)))
    }

    /// Called by the writer between transactions.
    pub(super) fn keep_up(&mut self) {
        if self.pages < CHECKPOINT_PAGES {
            return;
        }
        let far_behind = self.pages >= MAX_LOG_PAGES as usize;
        if self.long.swap(false, Ordering::Relaxed) || far_behind {
            self.worker.run_blocking(|connection| checkpoint(connection, "PRAGMA wal_checkpoint(RESTART)"));
            self.pages = 0;
        } else if !self.running.swap(true, Ordering::Relaxed) {
            let (running, long) = (self.running.clone(), self.long.clone());
            self.worker.post(move |connection| {
                long.store(
                    checkpoint(connection, "PRAGMA wal_checkpoint(PASSIVE)") >= MAX_LOG_PAGES,
                    Ordering::Relaxed,
                );
                running.store(false, Ordering::Relaxed);
            });
            self.pages = 0;
        }
    }
}

/// Gives the length of the log in pages.
fn checkpoint(connection: &Connection, pragma: &str) -> i64 {
    connection.query_row(pragma, [], |row| row.get(1)).unwrap_or_else(|error| {
        tracing::warn!(%error, "a checkpoint of the SQLite store failed");
        0
    })
}
