//! Opens the database file, and makes its schema.

use std::fs::OpenOptions;
use std::io::ErrorKind;
use std::path::Path;
use std::time::{Duration, Instant};

use onceward::store::{StoreError, StoreErrorKind};
use parking_lot::Mutex;
use rusqlite::{Connection, Error, ErrorCode, OpenFlags, TransactionBehavior};

use crate::common::row::malformed;
use crate::common::table::{Schema, Table};
use crate::common::url::OPEN_TIMEOUT;

/// How long a connection waits for SQLite's one write lock.
pub(super) const BUSY_TIMEOUT: Duration = Duration::from_secs(5);

/// Earlier versions can corrupt a WAL database that several connections share.
const MIN_VERSION: i32 = 3_051_003;

pub(crate) fn schema(table: &Table) -> Result<Schema, StoreError> {
    if table.schema.is_some() {
        return Err(StoreError::setup("SQLite has no schemas: leave `schema` out"));
    }
    let migrations = [include_str!("v1.sql")].map(|migration| migration.replace("{name}", &table.name));
    Ok(Schema { versions: table.quoted('"', "_schema"), migrations: migrations.into() })
}

/// Makes the file and its schema if need be, and gives the first connection.
pub(super) fn prepare(path: &Path, table: &Table) -> Result<Connection, StoreError> {
    if rusqlite::version_number() < MIN_VERSION {
        let version = rusqlite::version();
        return Err(StoreError::setup(format!(
            "SQLite {version} can corrupt a shared database: update libsqlite3-sys to get 3.51.3 or later"
        )));
    }
    let schema = schema(table)?;
    create(path)?;
    let mut connection = connect(path)?;
    if connection.is_readonly("main").map_err(failure)? {
        return Err(StoreError::setup("the file is read-only"));
    }
    use_wal(&connection)?;
    if schema.upgrade(version(&connection, table, &schema)?)?.is_some() {
        let transaction =
            connection.transaction_with_behavior(TransactionBehavior::Immediate).map_err(failure)?;
        if let Some(script) = schema.upgrade(version(&transaction, table, &schema)?)? {
            transaction.execute_batch(&script).map_err(failure)?;
        }
        transaction.commit().map_err(failure)?;
    }
    Ok(connection)
}

pub(super) fn connect(path: &Path) -> Result<Connection, StoreError> {
    let flags = OpenFlags::SQLITE_OPEN_READ_WRITE | OpenFlags::SQLITE_OPEN_NO_MUTEX;
    let connection = Connection::open_with_flags(path, flags).map_err(failure)?;
    connection.busy_timeout(BUSY_TIMEOUT).map_err(failure)?;
    connection
        .execute_batch(
            "PRAGMA synchronous = FULL; PRAGMA fullfsync = ON; PRAGMA wal_autocheckpoint = 0;
             PRAGMA journal_size_limit = 100000000; PRAGMA cache_size = -16000;",
        )
        .map_err(failure)?;
    Ok(connection)
}

/// Makes an empty file that only its owner can read. SQLite gives the log and its index the same mode.
fn create(path: &Path) -> Result<(), StoreError> {
    // Closing a file drops all of this process's locks on it, so no other store may open it before it is closed.
    static CREATING: Mutex<()> = Mutex::new(());
    let _creating = CREATING.lock();
    match private_file().write(true).create_new(true).open(path) {
        Ok(_) => Ok(()),
        Err(_) if path.is_dir() => Err(StoreError::setup("it is a folder: name a file in it")),
        Err(error) if error.kind() == ErrorKind::AlreadyExists => Ok(()),
        Err(error) if error.kind() == ErrorKind::NotFound => {
            Err(StoreError::setup("its folder does not exist"))
        }
        Err(error) => Err(StoreError::setup(format!("can't create the file: {error}"))),
    }
}

/// Options that make a file which only its owner can read.
pub(super) fn private_file() -> OpenOptions {
    let mut options = OpenOptions::new();
    #[cfg(unix)]
    std::os::unix::fs::OpenOptionsExt::mode(&mut options, 0o600);
    options
}

fn use_wal(connection: &Connection) -> Result<(), StoreError> {
    let started = Instant::now();
    loop {
        match connection.query_row("PRAGMA journal_mode = WAL", [], |row| row.get::<_, String>(0)) {
            Ok(mode) if mode == "wal" => return Ok(()),
            Ok(_) => {
                return Err(StoreError::setup("its file system does not support SQLite's write-ahead log"));
            }
            // Two processes that switch at once would deadlock, so SQLite fails one of them without waiting.
            Err(error) if is_busy(&error) && started.elapsed() < OPEN_TIMEOUT / 2 => {
                std::thread::sleep(Duration::from_millis(5));
            }
            Err(error) => return Err(failure(error)),
        }
    }
}

fn version(connection: &Connection, table: &Table, schema: &Schema) -> Result<i64, StoreError> {
    if !connection.table_exists(None, format!("{}_schema", table.name).as_str()).map_err(failure)? {
        return Ok(0);
    }
    connection.query_row(&schema.version_query(), [], |row| row.get(0)).map_err(failure)
}

pub(super) fn is_busy(error: &Error) -> bool {
    error.sqlite_error_code() == Some(ErrorCode::DatabaseBusy)
}

pub(super) fn failure(error: Error) -> StoreError {
    use ErrorCode::*;
    let kind = match error.sqlite_error_code() {
        Some(DatabaseBusy) => {
            return StoreError::not_applied("another connection holds the SQLite database's write lock")
                .with_source(error);
        }
        Some(NotADatabase | ReadOnly | CannotOpen | PermissionDenied | DatabaseCorrupt) => {
            StoreErrorKind::Setup
        }
        // A commit whose sync failed may still be found in the log after a crash.
        Some(SystemIoFailure) => StoreErrorKind::Uncertain,
        None if matches!(error, Error::InvalidColumnType(..)) => return malformed(error),
        _ => StoreErrorKind::NotApplied,
    };
    StoreError::new(kind, format!("SQLite: {error}")).with_source(error)
}
