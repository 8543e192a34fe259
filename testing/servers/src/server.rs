//! What all servers share: a port and a folder that outlast restarts of the process.

use std::io::{BufRead, BufReader, Write};
use std::net::{Ipv4Addr, TcpStream};
use std::process::Command;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use rustix::process::Signal;

use crate::Process;
use crate::port::Port;
use crate::watchdog::Folder;

/// Tells whether the server on a port is ready.
pub(crate) type Probe = fn(u16) -> bool;

#[derive(Debug)]
pub(crate) struct Server {
    // Fields drop in order: the process ends before its folder and port are given up.
    running: Mutex<(Process, Command)>,
    ready: Probe,
    stop_signal: Signal,
    _folder: Folder,
    port: Port,
}

impl Server {
    /// `stop_signal` is the signal that stops it for good.
    pub(crate) fn start(
        mut command: Command,
        folder: Folder,
        port: Port,
        ready: Probe,
        stop_signal: Signal,
    ) -> Self {
        let process = launch(command.current_dir(folder.path()), port.number, ready, stop_signal);
        Self { running: Mutex::new((process, command)), ready, stop_signal, _folder: folder, port }
    }

    pub(crate) fn port(&self) -> u16 {
        self.port.number
    }

    pub(crate) fn kill(&self) {
        self.running().0.kill();
    }

    /// Panics with the log if it ends first.
    pub(crate) fn wait_until(&self, what: &str, condition: impl FnMut() -> bool) {
        self.running().0.wait_until(what, condition);
    }

    /// Asks it to end, and waits until it has.
    pub(crate) fn shut_down(&self) {
        let process = &self.running().0;
        process.signal(crate::Signal::Term);
        process.wait();
    }

    pub(crate) fn restart(&self) {
        let (process, command) = &mut *self.running();
        process.kill();
        *process = launch(command, self.port(), self.ready, self.stop_signal);
    }

    pub(crate) fn log(&self) -> String {
        self.running().0.log()
    }

    fn running(&self) -> MutexGuard<'_, (Process, Command)> {
        self.running.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

fn launch(command: &mut Command, port: u16, ready: Probe, stop_signal: Signal) -> Process {
    let process = Process::spawn_ending_with(command, stop_signal);
    process.wait_until("it is ready", || ready(port));
    process
}

/// The first line that the server on this port sends once it is greeted.
pub(crate) fn first_line(port: u16, greeting: &str) -> Option<String> {
    let mut stream = TcpStream::connect((Ipv4Addr::LOCALHOST, port)).ok()?;
    stream.set_read_timeout(Some(Duration::from_secs(5))).ok()?;
    stream.write_all(greeting.as_bytes()).ok()?;
    BufReader::new(stream).lines().next()?.ok()
}

/// Gives a type with a `server` field the methods that every single server has.
macro_rules! controls {
    () => {
        /// Its loopback port.
        pub fn port(&self) -> u16 {
            self.server.port()
        }

        /// Crashes it as `kill -9` does, with its children.
        pub fn kill(&self) {
            self.server.kill();
        }

        /// Starts it again with the same port and data, after killing it if it still runs, and waits until it is
        /// ready.
        pub fn restart(&self) {
            self.server.restart();
        }

        /// What it has printed since it last started.
        pub fn log(&self) -> String {
            self.server.log()
        }
    };
}

/// Gives a type with a `start` function one instance for the whole process.
macro_rules! shared {
    ($server:ty) => {
        /// One server for all tests of this process. A test that kills or reconfigures a server starts its own.
        pub fn shared() -> &'static Self {
            static SHARED: std::sync::LazyLock<$server> = std::sync::LazyLock::new(<$server>::start);
            &SHARED
        }
    };
}

pub(crate) use {controls, shared};
