//! A child process that never outlives this one.

use std::fs::{self, File};
use std::net::{Ipv4Addr, TcpStream};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::{Mutex, MutexGuard, PoisonError};

use rustix::process::{self as os, Pid};

use crate::watchdog::{Folder, Watchdog};
use crate::{WAIT_TIMEOUT, eventually};

/// What to send to a [`Process`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Signal {
    /// Asks it to end.
    Term,
    /// Asks it to end as Ctrl-C does.
    Int,
    /// Freezes it.
    Stop,
    /// Thaws it.
    Cont,
    /// Ends it at once.
    Kill,
}

/// A running program whose output goes to a log. It is killed when it is dropped, and when this process ends.
#[derive(Debug)]
pub struct Process {
    name: String,
    pid: Pid,
    stop_signal: os::Signal,
    state: Mutex<State>,
    folder: Folder,
}

#[derive(Debug)]
struct State {
    child: Child,
    /// Gone once the child is reaped, because its id may then be given to a stranger.
    watchdog: Option<Watchdog>,
}

impl State {
    fn status(&mut self) -> Option<ExitStatus> {
        let status = self.child.try_wait().ok()??;
        self.watchdog = None;
        Some(status)
    }
}

impl Process {
    /// Starts `command`, with no input and with both its outputs in the log.
    pub fn spawn(command: &mut Command) -> Self {
        Self::spawn_ending_with(command, os::Signal::KILL)
    }

    /// `stop_signal` is the signal that ends it on drop.
    pub(crate) fn spawn_ending_with(command: &mut Command, stop_signal: os::Signal) -> Self {
        let name = command.get_program().display().to_string();
        let folder = Folder::new();
        let log = || File::options().create(true).append(true).open(folder.join("log")).expect("no log file");
        command.stdin(Stdio::null()).stdout(log()).stderr(log()).process_group(0);
        let child = command.spawn().unwrap_or_else(|error| panic!("{name} does not start: {error}"));
        let script = format!(r#"kill -{} "-$1""#, stop_signal.as_raw());
        let watchdog = Some(Watchdog::at_exit(&script, child.id().to_string()));
        Self {
            name,
            pid: Pid::from_child(&child),
            stop_signal,
            state: Mutex::new(State { child, watchdog }),
            folder,
        }
    }

    /// Its process id.
    pub fn id(&self) -> u32 {
        self.state().child.id()
    }

    /// Waits until this loopback port takes connections. Panics with the log if the process ends first.
    #[track_caller]
    pub fn wait_for_port(&self, port: u16) {
        self.wait_until(&format!("port {port} listens"), || {
            TcpStream::connect((Ipv4Addr::LOCALHOST, port)).is_ok()
        });
    }

    /// Waits until the log holds this text. Panics with the log if the process ends first.
    #[track_caller]
    pub fn wait_for_log(&self, text: &str) {
        self.wait_until(&format!("it logs {text:?}"), || self.log().contains(text));
    }

    /// Waits for a whole log line that contains `text`, and returns the first loopback port after that text.
    #[track_caller]
    pub fn port_in_log(&self, text: &str) -> u16 {
        let find = || {
            let log = self.log();
            let line = log.split_once(text)?.1.split_once('\n')?.0;
            line.split_once("127.0.0.1:")?.1.split(|c: char| !c.is_ascii_digit()).next()?.parse().ok()
        };
        self.wait_until(&format!("it logs {text:?} with an address"), || find().is_some());
        find().expect("a log only grows")
    }

    #[track_caller]
    pub(crate) fn wait_until(&self, what: &str, mut ready: impl FnMut() -> bool) {
        let mut ended = None;
        let mut is_ready = false;
        eventually(|| {
            ended = self.status();
            is_ready = ready();
            is_ready || ended.is_some()
        });
        let why = ended.map_or(format!("took over {WAIT_TIMEOUT:?}"), |status| format!("ended ({status})"));
        assert!(is_ready, "{} {why} while waiting until {what}:\n{}", self.name, self.log());
    }

    /// Sends a signal to it and its process group, unless it has ended.
    pub fn signal(&self, signal: Signal) {
        self.send(match signal {
            Signal::Term => os::Signal::TERM,
            Signal::Int => os::Signal::INT,
            Signal::Stop => os::Signal::STOP,
            Signal::Cont => os::Signal::CONT,
            Signal::Kill => os::Signal::KILL,
        });
    }

    /// How it ended, if it has.
    pub fn status(&self) -> Option<ExitStatus> {
        self.state().status()
    }

    /// Waits until it ends. Panics with the log after two minutes.
    #[track_caller]
    pub fn wait(&self) -> ExitStatus {
        eventually(|| self.status().is_some());
        self.status().unwrap_or_else(|| panic!("{} does not end:\n{}", self.name, self.log()))
    }

    /// All that it has printed so far.
    pub fn log(&self) -> String {
        String::from_utf8_lossy(&fs::read(self.folder.join("log")).unwrap_or_default()).into_owned()
    }

    /// Kills it and its children, also those that left its process group, and waits until they are gone.
    pub fn kill(&self) {
        if self.status().is_some() {
            return;
        }
        // Frozen, it can neither start a child nor reap one, so the list stays true.
        self.signal(Signal::Stop);
        let children = children_of(self.pid);
        for &child in &children {
            let _ = os::kill_process(child, os::Signal::KILL);
        }
        self.signal(Signal::Kill);
        self.wait();
        crate::wait_until("its children end", || {
            children.iter().all(|&child| living_parent(child).is_none())
        });
    }

    fn send(&self, signal: os::Signal) {
        let mut state = self.state();
        if state.status().is_none() {
            let _ = os::kill_process_group(self.pid, signal);
        }
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.send(self.stop_signal);
        self.send(os::Signal::CONT);
        eventually(|| self.status().is_some());
    }
}

/// Empty where there is no `/proc`.
fn children_of(parent: Pid) -> Vec<Pid> {
    let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
    let all = entries.filter_map(|entry| Pid::from_raw(entry.file_name().to_str()?.parse().ok()?));
    all.filter(|&pid| living_parent(pid) == Some(parent)).collect()
}

/// The parent of a process that is neither gone nor a zombie.
fn living_parent(pid: Pid) -> Option<Pid> {
    let stat = fs::read_to_string(format!("/proc/{}/stat", pid.as_raw_nonzero())).ok()?;
    let mut fields = stat.rsplit_once(") ")?.1.split(' ');
    fields.next().filter(|&state| state != "Z")?;
    Pid::from_raw(fields.next()?.parse().ok()?)
}
