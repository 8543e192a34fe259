//! Stand-ins for two outside services. Each keeps a file that no rollback of the shop's can reach.

use std::fs::File;
use std::io::{Read, Result, Write};
use std::path::{Path, PathBuf};

/// A card provider that, like real ones, makes one charge for each idempotency key.
pub(crate) struct Provider(PathBuf);

impl Provider {
    pub(crate) fn at(path: PathBuf) -> Self {
        Self(path)
    }

    /// Gives the charge's id.
    pub(crate) fn charge(&self, idempotency_key: &str, cents: u32) -> Result<String> {
        let mut log = Log::open(&self.0)?;
        let line = match log.find(idempotency_key) {
            Some(line) => line,
            None => log.append(idempotency_key, &format!("{cents} cents"))?,
        };
        Ok(format!("charge {line}"))
    }
}

/// A mailer that sends whatever it is given, also twice.
pub(crate) struct Mailer(PathBuf);

impl Mailer {
    pub(crate) fn at(path: PathBuf) -> Self {
        Self(path)
    }

    pub(crate) fn send(&self, message_id: &str, text: &str) -> Result<()> {
        Log::open(&self.0)?.append(message_id, text).map(drop)
    }

    pub(crate) fn has_sent(&self, message_id: &str) -> Result<bool> {
        Ok(Log::open(&self.0)?.find(message_id).is_some())
    }
}

/// A locked file of lines that each start with an id. They count from 1.
struct Log {
    file: File,
    text: String,
}

impl Log {
    fn open(path: &Path) -> Result<Self> {
        let (mut file, mut text) =
            (File::options().read(true).append(true).create(true).open(path)?, String::new());
        file.lock()?;
        file.read_to_string(&mut text)?;
        Ok(Self { file, text })
    }

    fn find(&self, id: &str) -> Option<usize> {
        self.text.lines().position(|line| line.starts_with(id)).map(|index| index + 1)
    }

    fn append(&mut self, id: &str, entry: &str) -> Result<usize> {
        self.file.write_all(format!("{id} {entry}\n").as_bytes())?;
        self.file.sync_data()?;
        Ok(self.text.lines().count() + 1)
    }
}
