//! Reserves loopback ports for programs that bind them later, and for addresses that must refuse connections.
//!
//! A port that is probed and then released can be taken before its user binds it. So a reservation keeps a socket bound
//! with `SO_REUSEADDR`, and never listens on it. Linux then gives the port to no other `bind(0)` and to no outgoing
//! connection, but lets a server that also sets `SO_REUSEADDR` listen on it, also again after a restart.
//!
//! A server in the test's own process needs none of this: it binds port 0 and keeps the listener.

use std::net::{Ipv4Addr, SocketAddr};

use socket2::{Domain, Socket, Type};

/// A TCP port that stays reserved while this value lives.
#[derive(Debug)]
pub(crate) struct Port {
    pub(crate) number: u16,
    /// Other systems would not let the server bind, so there the port is only probed.
    _socket: Option<Socket>,
}

impl Port {
    pub(crate) fn reserve() -> Self {
        let socket = Socket::new(Domain::IPV4, Type::STREAM, None).expect("no socket can be made");
        socket.set_reuse_address(true).expect("SO_REUSEADDR is refused");
        socket.bind(&SocketAddr::from((Ipv4Addr::LOCALHOST, 0)).into()).expect("no loopback port is free");
        let address = socket.local_addr().ok().and_then(|address| address.as_socket());
        let number = address.expect("a bound socket has an address").port();
        Self { number, _socket: cfg!(target_os = "linux").then_some(socket) }
    }
}

/// A loopback port that refuses connections until a server listens on it. It stays reserved until this process ends,
/// at the cost of one file descriptor.
pub fn free_port() -> u16 {
    Box::leak(Box::new(Port::reserve())).number
}
