//! Space that is set aside, so that a full volume can be recovered.
//!
//! Deleting records needs room in the log. The log is reused only after a checkpoint, which needs room for the pages
//! by which the database has grown. So the database may grow only while a file beside it holds that much space, and
//! some more. When the volume is full, that file is deleted.

use std::fs;
use std::io::{self, ErrorKind, Read};
use std::path::{Path, PathBuf};

use onceward::store::StoreError;

use super::file::{failure, private_file};
use super::identity::beside;

/// The reserve grows by multiples of this.
const INCREMENT: u64 = 256 << 10;
/// Room in the log for a sweep of a thousand records.
const MAX_SPARE: u64 = 4 << 20;
/// What one large result made necessary is given back.
const MAX_EXCESS: u64 = 64 << 20;

/// Why a write failed.
#[derive(derive_more::From)]
pub(super) enum WriteError {
    /// The volume is full, and nothing was written.
    NoRoom,
    #[from]
    Other(StoreError),
}

impl From<rusqlite::Error> for WriteError {
    fn from(error: rusqlite::Error) -> Self {
        use rusqlite::ffi::{SQLITE_FULL, SQLITE_IOERR_SHMSIZE};
        match error.sqlite_error().map(|error| error.extended_code) {
            Some(SQLITE_FULL | SQLITE_IOERR_SHMSIZE) => Self::NoRoom,
            _ => Self::Other(failure(error)),
        }
    }
}

impl From<WriteError> for StoreError {
    fn from(error: WriteError) -> Self {
        match error {
            WriteError::NoRoom => Self::not_applied(
                "the SQLite store's volume is full: free some space, or wait until records expire",
            ),
            WriteError::Other(error) => error,
        }
    }
}

/// The file is measured each time, since processes share it.
pub(super) struct Reserve {
    database: PathBuf,
    path: PathBuf,
}

impl Reserve {
    pub(super) fn of(database: &Path) -> io::Result<Self> {
        Ok(Self { database: database.into(), path: beside(database, "-reserve")? })
    }

    /// Sets aside what a database of this size needs. Writes with no new key may use half of the spare room, so that
    /// running operations can finish.
    pub(super) fn cover(&self, database_bytes: u64, has_new_keys: bool) -> Result<(), WriteError> {
        let spare = (database_bytes / 8).clamp(INCREMENT, MAX_SPARE) / if has_new_keys { 1 } else { 2 };
        let on_disk = fs::metadata(&self.database).map_or(database_bytes, |file| file.len());
        match self.resize(database_bytes.saturating_sub(on_disk) + spare) {
            Err(error) if matches!(error.kind(), ErrorKind::StorageFull | ErrorKind::QuotaExceeded) => {
                return Err(WriteError::NoRoom);
            }
            // The records are safe without it.
            Err(error) => tracing::debug!(%error, path = %self.path.display(), "no space could be set aside"),
            Ok(()) => {}
        }
        Ok(())
    }

    pub(super) fn release(&self) {
        _ = fs::remove_file(&self.path);
    }

    fn resize(&self, bytes: u64) -> io::Result<()> {
        // Whatever else has this name, a link above all, is never written to.
        let size = fs::symlink_metadata(&self.path).ok().filter(fs::Metadata::is_file).map(|file| file.len());
        if size.is_some_and(|size| (bytes..bytes + MAX_EXCESS).contains(&size)) {
            return Ok(());
        }
        let mut file = private_file().append(true).create_new(size.is_none()).open(&self.path)?;
        let (size, wanted) = (size.unwrap_or(0), bytes.next_multiple_of(INCREMENT / 2));
        let Some(missing) = wanted.checked_sub(size) else { return file.set_len(wanted) };
        // A file that is only made longer would occupy nothing.
        io::copy(&mut io::repeat(0).take(missing), &mut file)
            .map(drop)
            .inspect_err(|_| _ = file.set_len(size))
    }
}
