//! Cleans up after a process that ends without running its destructors.

use std::ffi::OsStr;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

use tempfile::TempDir;

/// A shell that runs a script when its input closes, which is when this process ends. Dropping it calls that off.
#[derive(Debug)]
pub(crate) struct Watchdog(Child);

impl Watchdog {
    /// `argument` is the script's `$1`.
    pub(crate) fn at_exit(script: &str, argument: impl AsRef<OsStr>) -> Self {
        let shell = Command::new("/bin/sh")
            .args(["-c", &format!("read -r _; {script}"), "watchdog"])
            .arg(argument)
            .stdin(Stdio::piped())
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            // A group of its own keeps it alive through the Ctrl-C that ends the tests.
            .process_group(0)
            .spawn();
        Self(shell.expect("/bin/sh does not start"))
    }
}

impl Drop for Watchdog {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

/// A temporary folder that is removed however this process ends.
#[derive(Debug)]
pub(crate) struct Folder {
    folder: TempDir,
    _watchdog: Watchdog,
}

impl Folder {
    pub(crate) fn new() -> Self {
        let folder = TempDir::with_prefix("onceward-").expect("no temporary folder can be made");
        // A server that is being stopped at the same moment may still add files.
        let script = r#"for _ in 1 2 3 4 5; do sleep 1; rm -rf -- "$1" && break; done"#;
        Self { _watchdog: Watchdog::at_exit(script, folder.path()), folder }
    }

    pub(crate) fn path(&self) -> &Path {
        self.folder.path()
    }

    pub(crate) fn join(&self, name: &str) -> PathBuf {
        self.path().join(name)
    }

    /// Makes a file in the folder.
    pub(crate) fn write(&self, name: &str, text: &str) -> PathBuf {
        let path = self.join(name);
        std::fs::write(&path, text).unwrap_or_else(|error| panic!("{}: {error}", path.display()));
        path
    }
}
