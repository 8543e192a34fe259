//! Too much, too slow and too deep, under real limits of the operating system.

use std::io::Write;
use std::process::Command;
use std::thread::{scope, sleep};
use std::time::Duration;

use bytes::Bytes;
use http::Request;
use onceward_servers::wait_until;

use crate::http2::unread_streams;
use crate::support::{Launch, Proxy, Rest, Script, World, new_key};
use crate::wire::{Wire, assert_has};

const MIB: usize = 1 << 20;
const MAX_BODY: usize = 32 * MIB;

/// An allocation past 3 GiB fails, which ends the process. The limit counts address space, also what the allocator has
/// given back to the system, so the tests judge by resident memory.
fn capped(world: &World) -> Launch<'_> {
    world.launch().under(&["prlimit", "--data=3221225472"])
}

#[track_caller]
fn assert_serves_and_peaked_below(proxy: &Proxy, mebibytes: usize) {
    proxy.post(&new_key()).send().fresh(201);
    let status = std::fs::read_to_string(format!("/proc/{}/status", proxy.process.id())).unwrap();
    let line = status.lines().find_map(|line| line.strip_prefix("VmHWM:")).unwrap();
    let peak = line.trim_end_matches("kB").trim().parse::<usize>().unwrap() / 1024;
    println!("the peak was {peak} MiB");
    assert!(peak < mebibytes);
}

#[test]
fn five_hundred_maximal_bodies_at_once_are_served_or_refused() {
    let world = World::new();
    let proxy = capped(&world).start();
    let before = proxy.post("before").send().fresh(201);
    let body = Bytes::from(vec![b'x'; MAX_BODY]);
    let upload = |key: &str| proxy.post(key).header("content-type", "image/png").body(body.clone());
    let uploads: Vec<_> = (0..500).map(|key| upload(&key.to_string()).start()).collect();
    proxy.post("meanwhile").send_past(&["overloaded"]).fresh(201);
    let (served, refused): (Vec<_>, Vec<_>) =
        uploads.into_iter().map(|upload| upload.finish()).partition(|reply| reply.status == 201);
    assert_eq!(world.upstream.runs(), served.len() + 2);
    refused.into_iter().for_each(|reply| drop(reply.problem(503, "overloaded")));

    upload("alone").send().fresh(201);
    proxy.post("before").send().replay_of(&before);
    assert_serves_and_peaked_below(&proxy, 640);
}

#[test]
fn an_endless_request_is_refused_at_the_limit() {
    let world = World::new();
    let proxy = capped(&world).start();
    let mut client = Wire::to(proxy.port);
    let mut socket = client.post("k", &["Transfer-Encoding: chunked"]).socket().try_clone().unwrap();
    let chunk = format!("{MIB:x}\r\n{}\r\n", "x".repeat(MIB));
    scope(|threads| {
        threads.spawn(|| while socket.write_all(chunk.as_bytes()).is_ok() {});
        assert_has(&client.until("}"), &["http/1.1 413", "request_too_large"]);
        let _ = client.socket().shutdown(std::net::Shutdown::Both);
    });
    assert_eq!(world.upstream.runs(), 0);
    assert_serves_and_peaked_below(&proxy, 256);
}

#[test]
fn an_endless_response_flows_through_and_is_not_kept() {
    let world = World::new();
    let proxy = capped(&world).start();
    let first = proxy.post("k").script(Script::new().padded(MIB).streamed(Rest::Endless)).start();
    first.wait_for_bytes(300 * MIB);
    drop(first);
    assert_serves_and_peaked_below(&proxy, 192);
}

#[test]
fn deep_json_is_compared_by_its_bytes() {
    let world = World::new();
    let proxy = capped(&world).start();
    for (open, close) in [("[", "]"), (r#"{"a":"#, "}")] {
        let deep = format!("{}1{}", open.repeat(100_000), close.repeat(100_000));
        let first = proxy.post(open).body(deep.clone()).send().fresh(201);
        proxy.post(open).body(deep.clone()).send().replay_of(&first);
        proxy.post(open).body(deep + " ").send().problem(422, "request_mismatch");
    }
    assert_serves_and_peaked_below(&proxy, 256);
}

#[test]
fn work_beyond_the_bound_is_refused_until_there_is_room() {
    let world = World::new();
    let proxy = world.launch().flag("max-in-flight", "1").start();
    let _running = proxy.post("running").script(Script::new().held()).start();
    world.upstream.wait_for_runs(1);
    proxy.post("k").send().problem(503, "overloaded");
    world.upstream.release();
    proxy.post("k").send_past(&["overloaded"]).fresh(201);
}

#[test]
fn a_low_soft_limit_on_files_is_raised() {
    let world = World::new();
    let proxy = world.launch().under(&["prlimit", "--nofile=32:"]).start();
    let calls: Vec<_> =
        (0..40).map(|_| proxy.post(&new_key()).script(Script::new().held()).start()).collect();
    world.upstream.wait_for_runs(40);
    world.upstream.release();
    calls.into_iter().for_each(|call| drop(call.finish().fresh(201)));
}

#[test]
fn a_full_disk_refuses_new_work_and_loses_nothing() {
    let world = World::new();
    let proxy = capped(&world).start();
    let limit_files_to = |size| {
        let arguments = [format!("--pid={}", proxy.process.id()), format!("--fsize={size}:")];
        assert!(Command::new("prlimit").args(arguments).status().unwrap().success());
    };
    let before = proxy.post("before").send().fresh(201);
    let running = proxy.post("running").script(Script::new().held()).start();
    world.upstream.wait_for_runs(2);

    limit_files_to("0");
    proxy.post("refused").send().problem(503, "store_unavailable");
    proxy.post("before").send().replay_of(&before);
    world.upstream.release();
    let during = running.finish().fresh(201);
    assert_eq!(world.upstream.runs(), 2);

    limit_files_to("unlimited");
    let passing = ["in_progress", "store_unavailable"];
    proxy.post("running").send_past(&passing).replay_of(&during);
    proxy.post("refused").send_past(&passing).fresh(201);
    proxy.process.kill();
    world.proxy("").post("running").send().replay_of(&during);
}

/// Each waits out a timeout of 20 or 30 seconds, so they run side by side.
#[test]
fn stalled_clients_are_cut_off() {
    scope(|threads| {
        threads.spawn(a_dripping_body_times_out);
        threads.spawn(connections_with_no_request_are_closed);
        threads.spawn(|| clients_that_never_read_give_their_buffers_up(false));
        threads.spawn(|| clients_that_never_read_give_their_buffers_up(true));
    });
}

fn a_dripping_body_times_out() {
    let world = World::new();
    let proxy = capped(&world).start();
    let mut client = Wire::to(proxy.port);
    let mut socket = client.post("k", &["Content-Length: 1000000"]).socket().try_clone().unwrap();
    scope(|threads| {
        threads.spawn(|| {
            while socket.write_all(b"x").is_ok() {
                sleep(Duration::from_millis(200));
            }
        });
        assert_has(&client.until("}"), &["http/1.1 408", "request_timeout"]);
        let _ = client.socket().shutdown(std::net::Shutdown::Both);
    });
    proxy.post("k").send().fresh(201);
}

fn connections_with_no_request_are_closed() {
    let world = World::new();
    let proxy = capped(&world).flag("max-connections", "2").start();
    let [mut mute, mut halfway] = [(); 2].map(|()| Wire::to(proxy.port));
    halfway.send("POST /pay HTTP/1.1\r\nHost: a");
    proxy.post("k").send().fresh(201);
    assert_eq!(mute.rest(), "");
    assert!(!halfway.rest().contains("201"));
}

fn clients_that_never_read_give_their_buffers_up(is_http2: bool) {
    let world = World::new();
    let proxy = capped(&world).flag("max-buffered", "64MiB").start();
    let call = proxy.post("k").header("host", "api").header("content-type", "text/plain").body("");
    let first = call.clone().script(Script::new().padded(8 * MIB - 100)).send().fresh(201);

    let (mut wires, mut streams) = (Vec::new(), Vec::new());
    for _ in 0..50 {
        if is_http2 {
            let request = Request::post("http://api/pay").header("idempotency-key", "k");
            streams.extend(unread_streams(proxy.port, vec![request.header("content-type", "text/plain")]));
        } else {
            wires.push(Wire::to(proxy.port));
            wires.last_mut().unwrap().post("k", &["Content-Type: text/plain"]).head();
        }
    }
    call.send().problem(503, "overloaded");
    proxy.post("small").send().fresh(201);
    wait_until("the buffers are free", || {
        sleep(Duration::from_secs(1));
        call.send().is_replay()
    });
    call.send().replay_of(&first);
    assert_serves_and_peaked_below(&proxy, 384);
}
