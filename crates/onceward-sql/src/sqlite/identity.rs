//! Notices that the database's files were deleted or replaced.
//!
//! An open file outlives its name, so the store would go on writing records that no later process finds.

use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use onceward::store::StoreError;

/// The files that the store has open. Their numbers can't be given to other files meanwhile.
pub(super) struct Identity([(PathBuf, FileId); 3]);

type FileId = (u64, u64);

impl Identity {
    /// Notes the files of a database that a connection has read from, so that its log exists.
    pub(super) fn of(path: &Path) -> io::Result<Self> {
        let note = |path: PathBuf| file_id(&path).map(|id| (path, id));
        Ok(Self([note(path.into())?, note(beside(path, "-wal")?)?, note(beside(path, "-shm")?)?]))
    }

    pub(super) fn check(&self) -> Result<(), StoreError> {
        for (path, opened) in &self.0 {
            let fate = match file_id(path) {
                Ok(found) if found == *opened => continue,
                Ok(_) => "replaced",
                Err(error) if error.kind() == ErrorKind::NotFound => "deleted or moved",
                Err(error) => return Err(StoreError::not_applied(format!("{}: {error}", path.display()))),
            };
            return Err(StoreError::setup(format!(
                "{} was {fate} while the store had it open, so new records would be lost: move it back, or stop all \
                 processes that use it, restore it if you can, and start them again; keys whose records are gone \
                 can then run again",
                path.display()
            )));
        }
        Ok(())
    }
}

/// The path of a companion of the database. SQLite puts its own beside the target of a symbolic link.
pub(super) fn beside(database: &Path, suffix: &str) -> io::Result<PathBuf> {
    let mut path = database.canonicalize()?.into_os_string();
    path.push(suffix);
    Ok(path.into())
}

/// It does not open the file, since closing it would drop this process's locks on it.
fn file_id(path: &Path) -> io::Result<FileId> {
    let metadata = path.metadata()?;
    #[cfg(unix)]
    return Ok((
        std::os::unix::fs::MetadataExt::dev(&metadata),
        std::os::unix::fs::MetadataExt::ino(&metadata),
    ));
    // Windows does not let a file that SQLite has open be deleted.
    #[cfg(not(unix))]
    Ok((u64::from(metadata.is_file()), 0))
}
