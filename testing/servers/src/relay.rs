//! A TCP relay that breaks on command.

use std::io::{Read, Write};
use std::net::{Ipv4Addr, Shutdown, SocketAddr, TcpListener, TcpStream};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError, Weak};
use std::thread;
use std::time::Duration;

use crate::port::Port;
use crate::wait_until;

/// After the first bytes of a swallowed reply, this much silence shows that the server has finished.
const QUIET: Duration = Duration::from_millis(300);
const CHUNK: usize = 64 << 10;
const MAX_MARKER_LEN: usize = 1024;

/// Stands on loopback between clients and a server, and passes all bytes on until it is told otherwise.
#[derive(Debug)]
pub struct Relay {
    url: String,
    port: Port,
    shared: Arc<Shared>,
}

#[derive(Debug, Default)]
struct Shared {
    state: Mutex<State>,
    unstalled: Condvar,
}

#[derive(Debug, Default)]
struct State {
    /// Absent while the relay is cut.
    listener: Option<TcpListener>,
    connections: Vec<Weak<Connection>>,
    stalled: bool,
    markers: Option<Vec<Vec<u8>>>,
    dropped: usize,
}

#[derive(Debug)]
struct Connection {
    client: TcpStream,
    server: TcpStream,
    swallowing: AtomicBool,
}

impl Relay {
    /// A relay to the server in this URL, whose host must be `127.0.0.1` with a port.
    pub fn to(url: &str) -> Self {
        let (before, target, after) =
            split(url).unwrap_or_else(|| panic!("a relay needs a URL with 127.0.0.1:PORT in it, not {url}"));
        let port = Port::reserve();
        let url = format!("{before}127.0.0.1:{}{after}", port.number);
        let relay = Self { url, port, shared: Arc::default() };
        relay.mend();
        let shared = Arc::downgrade(&relay.shared);
        thread::spawn(move || {
            while let Some(shared) = shared.upgrade() {
                if shared.accept(target).is_none() {
                    thread::sleep(Duration::from_millis(2));
                }
            }
        });
        relay
    }

    /// The server's URL with the relay's port in it.
    pub fn url(&self) -> String {
        self.url.clone()
    }

    /// The same for a SQL server with TLS turned off, so that the relay can see markers.
    pub fn url_in_the_clear(&self) -> String {
        let url = self.url();
        let off = if url.starts_with("mysql") { "disabled" } else { "disable" };
        format!("{}?sslmode={off}", url.split('?').next().unwrap_or_default())
    }

    /// The relay's port.
    pub fn port(&self) -> u16 {
        self.port.number
    }

    /// Closes all connections, and refuses new ones.
    pub fn cut(&self) {
        let mut state = self.shared.state();
        state.listener = None;
        state
            .connections
            .drain(..)
            .filter_map(|connection| connection.upgrade())
            .for_each(|connection| connection.close());
        state.stalled = false;
        self.shared.unstalled.notify_all();
    }

    /// Passes nothing on and closes nothing, also on new connections. As in a real network, what was sent meanwhile
    /// arrives after [`mend`](Self::mend), unless [`cut`](Self::cut) comes first.
    pub fn stall(&self) {
        self.shared.state().stalled = true;
    }

    /// Ends a cut or a stall.
    pub fn mend(&self) {
        let mut state = self.shared.state();
        wait_until("the relay's port is free", || {
            state.listener = state.listener.take().or_else(|| listen(self.port()));
            state.listener.is_some()
        });
        state.stalled = false;
        self.shared.unstalled.notify_all();
    }

    /// Loses one reply. The next request that contains `marker` reaches the server; when the server has answered
    /// and fallen silent, the connection is closed with the answer undelivered. TLS hides markers.
    pub fn drop_reply_to(&self, marker: &[u8]) {
        self.drop_reply_to_any(&[marker]);
    }

    /// The same for the next request that contains one of these.
    pub fn drop_reply_to_any(&self, markers: &[&[u8]]) {
        let fits = |marker: &&[u8]| (1..=MAX_MARKER_LEN).contains(&marker.len());
        assert!(markers.iter().all(fits), "a marker has 1 to {MAX_MARKER_LEN} bytes");
        self.shared.state().markers = Some(markers.iter().map(|marker| marker.to_vec()).collect());
    }

    /// How many replies [`drop_reply_to`](Self::drop_reply_to) has lost.
    pub fn dropped(&self) -> usize {
        self.shared.state().dropped
    }
}

impl Drop for Relay {
    fn drop(&mut self) {
        self.cut();
    }
}

impl Shared {
    /// Connects one waiting client, if there is one. The lock is held throughout, so that a cut misses no connection.
    fn accept(self: &Arc<Self>, target: SocketAddr) -> Option<()> {
        let mut state = self.state();
        let (client, _) = state.listener.as_ref()?.accept().ok()?;
        let server = TcpStream::connect_timeout(&target, Duration::from_secs(5)).ok()?;
        client.set_nonblocking(false).and(client.set_nodelay(true)).and(server.set_nodelay(true)).ok()?;
        let connection = Arc::new(Connection { client, server, swallowing: AtomicBool::new(false) });
        state.connections.retain(|connection| connection.strong_count() > 0);
        state.connections.push(Arc::downgrade(&connection));
        for pass in [Self::pass_requests, Self::pass_replies] {
            let (shared, connection) = (self.clone(), connection.clone());
            thread::spawn(move || pass(&shared, &connection));
        }
        Some(())
    }

    fn pass_requests(&self, connection: &Connection) {
        let mut buffer = vec![0; CHUNK];
        // A marker may straddle two reads.
        let mut recent = Vec::new();
        while let Some(bytes) = self.receive(&connection.client, &mut buffer) {
            let old = recent.len();
            recent.extend_from_slice(bytes);
            let is_sent = |marker: &Vec<u8>| {
                recent[old.saturating_sub(marker.len() - 1)..]
                    .windows(marker.len())
                    .any(|window| window == marker)
            };
            if self.state().markers.take_if(|markers| markers.iter().any(is_sent)).is_some() {
                connection.swallowing.store(true, Ordering::SeqCst);
            }
            recent.drain(..recent.len().saturating_sub(MAX_MARKER_LEN));
            if (&connection.server).write_all(bytes).is_err() {
                break;
            }
        }
        let _ = connection.server.shutdown(Shutdown::Write);
    }

    fn pass_replies(&self, connection: &Connection) {
        let mut buffer = vec![0; CHUNK];
        while let Some(bytes) = self.receive(&connection.server, &mut buffer) {
            if connection.swallowing.load(Ordering::SeqCst) {
                let _ = connection.server.set_read_timeout(Some(QUIET));
            } else if (&connection.client).write_all(bytes).is_err() {
                break;
            }
        }
        // Counted first, so that a client which sees the connection close also sees the count.
        self.state().dropped += usize::from(connection.swallowing.load(Ordering::SeqCst));
        connection.close();
    }

    /// The next bytes, or nothing at the stream's end. A stall holds back both.
    fn receive<'a>(&self, mut from: &TcpStream, buffer: &'a mut [u8]) -> Option<&'a [u8]> {
        let count = from.read(buffer).unwrap_or(0);
        drop(self.unstalled.wait_while(self.state(), |state| state.stalled));
        (count > 0).then(|| &buffer[..count])
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Connection {
    fn close(&self) {
        let _ = self.client.shutdown(Shutdown::Both);
        let _ = self.server.shutdown(Shutdown::Both);
    }
}

fn listen(port: u16) -> Option<TcpListener> {
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, port)).ok()?;
    listener.set_nonblocking(true).ok()?;
    Some(listener)
}

/// What comes before a URL's loopback address, the address, and what comes after.
fn split(url: &str) -> Option<(&str, SocketAddr, &str)> {
    let (before, rest) = url.split_once("127.0.0.1:")?;
    let (port, after) = rest.split_at(rest.find(['/', '?']).unwrap_or(rest.len()));
    Some((before, (Ipv4Addr::LOCALHOST, port.parse().ok()?).into(), after))
}
