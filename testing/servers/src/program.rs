//! Finds and runs installed programs.

use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::{env, fs};

/// The program in the first folder that has one of these names. `package` is the Debian package that holds it.
pub(crate) fn find(names: &[&str], package: &str) -> PathBuf {
    let listed = ["ONCEWARD_TEST_BIN", "PATH"].into_iter().filter_map(env::var_os);
    listed
        .flat_map(|list| env::split_paths(&list).collect::<Vec<_>>())
        .chain(debian_folders())
        .flat_map(|folder| names.iter().map(move |name| folder.join(name)))
        .find(|path| path.is_file())
        .and_then(|path| std::path::absolute(path).ok())
        .unwrap_or_else(|| {
            panic!(
                "{} is not installed: run `apt-get install {package}`, or name its folder in ONCEWARD_TEST_BIN",
                names.join(" or ")
            )
        })
}

/// The newest PostgreSQL comes first.
fn debian_folders() -> impl Iterator<Item = PathBuf> {
    let installed = fs::read_dir("/usr/lib/postgresql").into_iter().flatten().flatten();
    let mut versions: Vec<u32> =
        installed.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).collect();
    versions.sort_unstable();
    let postgres =
        versions.into_iter().rev().map(|version| format!("/usr/lib/postgresql/{version}/bin").into());
    postgres.chain([PathBuf::from("/usr/sbin")])
}

/// Runs a command to its end, and gives what it printed without the last line break, or why it failed.
pub(crate) fn try_run(command: &mut Command) -> Result<String, String> {
    let output = command.stdin(Stdio::null()).output().map_err(|error| format!("{command:?}: {error}"))?;
    let (printed, complaint) =
        (String::from_utf8_lossy(&output.stdout), String::from_utf8_lossy(&output.stderr));
    if output.status.success() {
        Ok(printed.trim_end_matches(['\r', '\n']).to_owned())
    } else {
        Err(format!("{command:?}: {}\n{printed}{complaint}", output.status))
    }
}

/// Like [`try_run`], but a failure panics.
#[track_caller]
pub(crate) fn run(command: &mut Command) -> String {
    match try_run(command) {
        Ok(printed) => printed,
        Err(failure) => panic!("{failure}"),
    }
}

pub(crate) fn is_root() -> bool {
    rustix::process::geteuid().is_root()
}

#[cfg(test)]
mod tests {
    #[test]
    #[should_panic(expected = "apt-get install its-package")]
    fn a_missing_program_names_what_to_install() {
        super::find(&["onceward-no-such-program"], "its-package");
    }
}
