//! Bare sockets, for peers that no HTTP library would play.

use std::io::{BufRead, BufReader, ErrorKind, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::time::Duration;

use onceward_servers::wait_until;

pub(crate) struct Wire(BufReader<TcpStream>);

impl Wire {
    pub(crate) fn to(port: u16) -> Self {
        Self::on(TcpStream::connect(("127.0.0.1", port)).unwrap())
    }

    fn on(stream: TcpStream) -> Self {
        let timeout = Some(Duration::from_secs(120));
        stream.set_nonblocking(false).and(stream.set_nodelay(true)).unwrap();
        stream.set_read_timeout(timeout).and(stream.set_write_timeout(timeout)).unwrap();
        Self(BufReader::new(stream))
    }

    pub(crate) fn socket(&self) -> &TcpStream {
        self.0.get_ref()
    }

    #[track_caller]
    pub(crate) fn send(&mut self, data: impl AsRef<[u8]>) -> &mut Self {
        self.socket().write_all(data.as_ref()).unwrap();
        self
    }

    /// Sends the head of `POST /pay` under this key, with these further lines.
    #[track_caller]
    pub(crate) fn post(&mut self, key: &str, lines: &[&str]) -> &mut Self {
        let lines: String = lines.iter().flat_map(|line| [line, "\r\n"]).collect();
        self.send(format!("POST /pay HTTP/1.1\r\nHost: api\r\nIdempotency-Key: {key}\r\n{lines}\r\n"))
    }

    /// What comes up to and with `end`, in lower case.
    #[track_caller]
    pub(crate) fn until(&mut self, end: &str) -> String {
        let mut read = Vec::new();
        while !read.ends_with(end.as_bytes()) {
            let count = self.0.read_until(end.bytes().last().unwrap(), &mut read).unwrap();
            assert!(count > 0, "it closed before {end:?}, after {:?}", String::from_utf8_lossy(&read));
        }
        String::from_utf8_lossy(&read).to_lowercase()
    }

    #[track_caller]
    pub(crate) fn head(&mut self) -> String {
        self.until("\r\n\r\n")
    }

    /// What comes until the peer closes or resets, in lower case.
    #[track_caller]
    pub(crate) fn rest(&mut self) -> String {
        let mut read = Vec::new();
        if let Err(error) = self.0.read_to_end(&mut read) {
            assert_eq!(error.kind(), ErrorKind::ConnectionReset);
        }
        String::from_utf8_lossy(&read).to_ascii_lowercase()
    }
}

/// An upstream whose every byte the test writes.
pub(crate) struct BareUpstream(TcpListener);

impl BareUpstream {
    pub(crate) fn new() -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        listener.set_nonblocking(true).unwrap();
        Self(listener)
    }

    pub(crate) fn url(&self) -> String {
        format!("http://{}", self.0.local_addr().unwrap())
    }

    #[track_caller]
    pub(crate) fn accept(&self) -> Wire {
        Wire::on(self.accept_stream())
    }

    #[track_caller]
    pub(crate) fn accept_stream(&self) -> TcpStream {
        let mut accepted = None;
        wait_until("the proxy connects", || {
            accepted = self.0.accept().ok();
            accepted.is_some()
        });
        accepted.unwrap().0
    }
}

#[track_caller]
pub(crate) fn assert_has(text: &str, parts: &[&str]) {
    for part in parts {
        assert!(text.contains(part), "{part:?} is not in {text:.2000}");
    }
}
