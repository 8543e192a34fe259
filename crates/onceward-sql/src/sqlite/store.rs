//! `SqliteStore`: opening it, and its implementation of `Store`.

use std::path::{Path, PathBuf};
use std::slice;
use std::sync::Arc;

use onceward::store::{Action, BoxFuture, Capacity, Durability, Op, Page, Reply, Scan, Store, StoreError};
use onceward::{Clock, SystemClock};
use sqlx::sqlite::{SqliteConnectOptions, SqliteJournalMode, SqlitePoolOptions, SqliteSynchronous};
use sqlx::{ConnectOptions, Connection, SqlitePool};

use super::file;
use super::identity::Identity;
use super::records::Records;
use super::reserve::Reserve;
use super::wal::Checkpoints;
use super::worker::Worker;
use super::writer::Writer;
use crate::common::batch::Batch;
use crate::common::row::ScanRange;
use crate::common::table::Table;
use crate::common::url::{Kind, SqlUrl, open_with_timeout};
use crate::transaction::locks::LockTable;

/// Records in a SQLite file, which several processes on one machine may share. Clones share their connections.
///
/// The file is in WAL mode, and each batch is one commit with `synchronous=FULL`.
#[derive(Clone)]
pub struct SqliteStore {
    pub(super) shared: Arc<Shared>,
    pub(super) clock: Arc<dyn Clock>,
}

pub(super) struct Shared {
    options: SqliteConnectOptions,
    pub(super) table: Table,
    location: String,
    identity: Identity,
    volatile: bool,
    writer: Worker<Writer>,
    /// Answers replays and scans, so that they never queue behind the write lock.
    reader: Worker<Records>,
    pub(super) lock_table: LockTable,
    /// The queue of the transactions that the engine begins.
    pub(super) write_queue: Arc<tokio::sync::Mutex<()>>,
}

impl SqliteStore {
    /// Opens `sqlite://relative.db`, `sqlite:///absolute.db` or `sqlite:relative.db`, with the options `table` and
    /// `volatile`. A missing file is made, with mode 0600, and so is the schema.
    ///
    /// Cancelling this or any other way to open a store is harmless: the schema is made whole or not at all.
    pub async fn open(url: &str) -> Result<Self, StoreError> {
        let (options, target) = parse_url(url)?;
        Self::start(options, target.table, target.volatile).await
    }

    /// The file that the URL names, if opening the store would create it or create the store's table in it. It writes
    /// nothing. It gives `None` for another store's URL, and for one that names no file, which `open` refuses.
    pub async fn would_create(url: &str) -> Result<Option<PathBuf>, StoreError> {
        let Some((Kind::Sqlite, _)) = Kind::split(url) else { return Ok(None) };
        let (options, target) = parse_url(url)?;
        file::schema(&target.table)?;
        if check_is_file(&options).is_err() || options.get_filename().is_dir() {
            return Ok(None);
        }
        let path = std::path::absolute(options.get_filename()).map_err(StoreError::setup)?;
        let exists = has_table(&path, &target.table).await;
        let exists =
            exists.map_err(|error| StoreError::setup(format!("can't read {}: {error}", path.display())))?;
        Ok((!exists).then_some(path))
    }

    /// Opens the file at this path, as [`open`](Self::open) does.
    pub async fn open_path(path: impl AsRef<Path>) -> Result<Self, StoreError> {
        Self::connect(SqliteConnectOptions::new().filename(path), Table::default()).await
    }

    /// Opens the file of this pool, as [`open`](Self::open) does. The store makes connections of its own.
    pub async fn from_pool(pool: &SqlitePool) -> Result<Self, StoreError> {
        Self::connect((*pool.connect_options()).clone(), Table::default()).await
    }

    /// Opens this table in the file that the options name, as [`open`](Self::open) does.
    pub async fn connect(options: SqliteConnectOptions, table: Table) -> Result<Self, StoreError> {
        Self::start(options, table, false).await
    }

    async fn start(options: SqliteConnectOptions, table: Table, volatile: bool) -> Result<Self, StoreError> {
        check_is_file(&options)?;
        let path = std::path::absolute(options.get_filename()).map_err(StoreError::setup)?;
        let location = location(&path, &table);
        // If the file is deleted, a pool must not make an empty one in its place.
        let options = options.filename(&path).create_if_missing(false);
        let shown = location.clone();
        let opening = tokio::task::spawn_blocking(move || {
            let writer = Records::for_writing(file::prepare(&path, &table)?, &table)?;
            let checkpoints = Checkpoints::start(file::connect(&path)?)?;
            let reserve = Reserve::of(&path).map_err(StoreError::setup)?;
            let writer = Worker::spawn("onceward-write", Writer::new(writer, checkpoints, reserve))?;
            let reader = Worker::spawn("onceward-read", Records::new(file::connect(&path)?, &table)?)?;
            Ok(Shared {
                options,
                table,
                location,
                identity: Identity::of(&path).map_err(StoreError::setup)?,
                volatile,
                writer,
                reader,
                lock_table: LockTable::default(),
                write_queue: Arc::default(),
            })
        });
        let shared = open_with_timeout(&shown, async { opening.await.map_err(StoreError::setup)? }).await?;
        Ok(Self { shared: Arc::new(shared), clock: Arc::new(SystemClock) })
    }

    /// Takes the time for leases and expiry from this clock.
    pub fn with_clock(self, clock: impl Clock) -> Self {
        Self { clock: Arc::new(clock), ..self }
    }

    /// Options for the application's own connections to the store's file, with WAL and `synchronous=FULL`.
    pub fn connect_options(&self) -> SqliteConnectOptions {
        let options = self.shared.options.clone().journal_mode(SqliteJournalMode::Wal);
        options.synchronous(SqliteSynchronous::Full).pragma("fullfsync", "ON")
    }

    /// A new pool with [`connect_options`](Self::connect_options). It connects on first use.
    pub fn pool(&self) -> SqlitePool {
        SqlitePoolOptions::new().connect_lazy_with(self.connect_options())
    }

    /// Applies a leased batch.
    async fn apply_all(&self, ops: Arc<[Op]>) -> Result<Vec<Reply>, StoreError> {
        let may_replay = ops.iter().all(|op| matches!(op.action, Action::Read | Action::Claim(_)));
        // An idle writer does the read too, which saves a new key one switch between threads.
        let writer_reads = may_replay && self.shared.writer.is_idle();
        if may_replay
            && !writer_reads
            && let Some(replies) = self.replay(ops.clone()).await?
        {
            return Ok(replies);
        }
        let store = self.clone();
        let writing = self.shared.writer.run(move |writer, is_cancelled| {
            if writer_reads && let Some(replies) = writer.records.replay(&ops, store.clock.now())? {
                return Ok(replies);
            }
            if ops.iter().any(|op| matches!(op.action, Action::Claim(_) | Action::TakeOver(..))) {
                store.check_before_claiming()?;
            }
            writer.apply(&ops, &*store.clock, is_cancelled)
        });
        writing.await
    }

    /// The engine checks only every few seconds, and each key that ran meanwhile could run again.
    pub(super) fn check_before_claiming(&self) -> Result<(), StoreError> {
        if self.shared.volatile {
            Ok(())
        } else {
            self.shared.identity.check().map_err(StoreError::not_applied)
        }
    }

    /// Answers the claims that a committed record decides, with no lock.
    pub(super) async fn replay_committed(&self, batch: &mut Batch<'_>) -> Result<(), StoreError> {
        let pending = batch.pending();
        let reads = pending.iter().map(|(_, op)| Op { id: op.id, action: Action::Read }).collect();
        for ((at, op), reply) in pending.iter().zip(self.replay(reads).await?.unwrap_or_default()) {
            // The caller's transaction may have taken a lapsed record over.
            if matches!((&op.action, &reply), (Action::Claim(_), Reply::Found(record)) if !record.lapsed()) {
                batch.answer(*at, reply);
            }
        }
        Ok(())
    }

    /// The replies, if no operation has anything to write.
    async fn replay(&self, ops: Arc<[Op]>) -> Result<Option<Vec<Reply>>, StoreError> {
        let clock = self.clock.clone();
        self.shared.reader.run(move |records, _| records.replay(&ops, clock.now())).await
    }
}

pub(super) fn location(path: &Path, table: &Table) -> String {
    let absolute = std::path::absolute(path);
    format!("sqlite://{}{}", absolute.as_deref().unwrap_or(path).display(), table.query())
}

fn parse_url(url: &str) -> Result<(SqliteConnectOptions, SqlUrl), StoreError> {
    let target = SqlUrl::parse_as(url, Kind::Sqlite)?;
    let invalid = |error| StoreError::setup(format!("the sqlite URL is not valid: {error}"));
    Ok((target.url.parse().map_err(invalid)?, target))
}

async fn has_table(path: &Path, table: &Table) -> sqlx::Result<bool> {
    if !path.try_exists()? {
        return Ok(false);
    }
    let mut connection = SqliteConnectOptions::new().filename(path).connect().await?;
    let query = sqlx::query("SELECT 1 FROM sqlite_master WHERE name = ? COLLATE NOCASE").bind(&table.name);
    let found = query.fetch_optional(&mut connection).await;
    connection.close().await?;
    Ok(found?.is_some())
}

fn check_is_file(options: &SqliteConnectOptions) -> Result<(), StoreError> {
    // sqlx shows the mode only in a URL, and can't make one from every file name.
    let url = options.clone().filename("file").to_url_lossy();
    let mode = |wanted: &str| url.query_pairs().any(|(name, value)| name == "mode" && value == wanted);
    let name = options.get_filename().to_string_lossy();
    if mode("memory") || name.is_empty() || name == ":memory:" || name.starts_with("file:") {
        return Err(StoreError::setup(
            "the SQLite store needs the path of a file, as in sqlite://onceward.db; \
             to keep records in memory, use the memory store (memory://)",
        ));
    }
    if mode("ro") {
        return Err(StoreError::setup("the SQLite store can't be read-only: leave `mode=ro` out"));
    }
    Ok(())
}

impl Store for SqliteStore {
    fn apply<'a>(&'a self, ops: &'a [Op]) -> BoxFuture<'a, Result<Vec<Reply>, StoreError>> {
        Box::pin(async move {
            if !self.shared.lock_table.contains_any(ops) {
                return self.apply_all(ops.into()).await;
            }
            // Records that an open transaction of this process has claimed are answered without its write lock.
            let mut batch = Batch::new(ops);
            self.replay_committed(&mut batch).await?;
            for (at, op) in batch.pending() {
                if !matches!(op.action, Action::Read)
                    && self.shared.lock_table.contains_any(slice::from_ref(op))
                {
                    batch.answer(at, Reply::Locked);
                }
            }
            let (positions, others): (Vec<_>, Vec<_>) =
                batch.pending().into_iter().map(|(at, op)| (at, op.clone())).unzip();
            for (at, reply) in positions.into_iter().zip(self.apply_all(others.into()).await?) {
                batch.answer(at, reply);
            }
            Ok(batch.finish())
        })
    }

    fn scan<'a>(&'a self, scan: &'a Scan) -> BoxFuture<'a, Result<Page, StoreError>> {
        let (range, lapsed_only, clock) = (ScanRange::of(scan), scan.lapsed_only, self.clock.clone());
        Box::pin(self.shared.reader.run(move |records, _| records.scan(&range, lapsed_only, clock.now())))
    }

    fn sweep(&self, limit: usize) -> BoxFuture<'_, Result<usize, StoreError>> {
        let clock = self.clock.clone();
        Box::pin(
            self.shared.writer.run(move |writer, is_cancelled| writer.sweep(limit, &*clock, is_cancelled)),
        )
    }

    fn durability(&self) -> BoxFuture<'_, Result<Durability, StoreError>> {
        // Opening sets both, and fails if it can't.
        let detail = format!("SQLite {} with journal_mode=wal and synchronous=FULL", rusqlite::version());
        Box::pin(async { Ok(Durability { durable: true, detail }) })
    }

    fn check_fitness(&self) -> BoxFuture<'_, Result<(), StoreError>> {
        Box::pin(async { self.shared.identity.check() })
    }

    fn is_volatile(&self) -> bool {
        self.shared.volatile
    }

    fn location(&self) -> String {
        self.shared.location.clone()
    }

    fn capacity(&self) -> Capacity {
        // The writer finds the next batch in its queue, and does not sleep between two commits.
        Capacity { lanes: 2, backlog: 32, ..Capacity::default() }
    }
}
