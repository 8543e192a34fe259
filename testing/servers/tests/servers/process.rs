use std::path::Path;
use std::process::Command;

use onceward_servers::{Postgres, Process, Signal, free_port, wait_until};

fn shell(script: &str) -> Process {
    Process::spawn(Command::new("sh").args(["-c", script]))
}

#[test]
fn a_process_gets_signals_and_logs_both_outputs() {
    let process = shell("trap 'echo bye >&2; exit 3' TERM; echo up; while :; do sleep 1; done");
    process.wait_for_log("up");
    process.signal(Signal::Term);
    assert_eq!(process.wait().code(), Some(3));
    assert!(process.log().ends_with("bye\n"));
}

#[test]
#[should_panic(expected = "bad config")]
fn a_process_that_ends_before_it_listens_shows_its_log() {
    shell("echo bad config").wait_for_port(free_port());
}

#[test]
fn a_frozen_process_is_killed_on_drop() {
    let process = shell("sleep 600");
    let id = rustix::process::Pid::from_raw(process.id().try_into().unwrap()).unwrap();
    process.signal(Signal::Stop);
    drop(process);
    assert!(rustix::process::test_kill_process(id).is_err());
}

/// Runs itself in a second process, which starts a server and is then killed.
#[test]
#[ignore = "needs PostgreSQL"]
fn a_server_and_its_folder_go_when_the_tests_are_killed() {
    if std::env::var_os("ONCEWARD_TEST_VICTIM").is_some() {
        let server = Postgres::shared();
        let folder = server.sql(&server.new_database(), "SHOW data_directory");
        println!("|{}|{folder}|started", server.port());
        std::thread::sleep(std::time::Duration::from_secs(120));
        return;
    }
    let mut command = Command::new(std::env::current_exe().unwrap());
    command
        .args(["--ignored", "--nocapture", "go_when_the_tests_are_killed"])
        .env("ONCEWARD_TEST_VICTIM", "1");
    let victim = Process::spawn(&mut command);
    victim.wait_for_log("|started");
    let log = victim.log();
    let fields: Vec<_> = log.split('|').collect();
    let (port, folder) = (fields[1].parse().unwrap(), Path::new(fields[2]));
    assert!(crate::listens(port) && folder.exists());
    victim.signal(Signal::Kill);
    wait_until("the server and its folder are gone", || !crate::listens(port) && !folder.exists());
}

#[test]
#[cfg(target_os = "linux")]
fn a_reserved_port_refuses_connections_and_can_be_listened_on_again_and_again() {
    let address = ("127.0.0.1", free_port());
    let refusal = std::net::TcpStream::connect(address).unwrap_err();
    assert_eq!(refusal.kind(), std::io::ErrorKind::ConnectionRefused);
    drop(std::net::TcpListener::bind(address).unwrap());
    // Another test's child process has a copy of that listener until it execs.
    wait_until("it can be bound again", || std::net::TcpListener::bind(address).is_ok());
}

#[test]
fn a_port_is_read_from_the_log_only_once_its_line_is_complete() {
    let process =
        shell("echo admin 127.0.0.1:1; printf 'ready at 127.0.0.1:80'; sleep 0.2; echo 80 to 127.0.0.1:2");
    assert_eq!(process.port_in_log("ready"), 8080);
}
