//! Loopback ports that stay free until they are used.

use std::hash::{BuildHasher, RandomState};
use std::net::{Ipv4Addr, TcpListener, UdpSocket};
use std::ops::Range;

/// Below the ports that the system gives to outgoing connections, which could otherwise take the port of a server
/// that is starting or restarting.
const CANDIDATES: Range<u64> = 12_000..32_000;

/// A TCP port that no other user of this crate is given, in any process, while this value lives.
#[derive(Debug)]
pub(crate) struct Port {
    pub(crate) number: u16,
    /// The UDP port of the same number serves as the lock.
    _lock: UdpSocket,
}

impl Port {
    pub(crate) fn reserve() -> Self {
        let random = RandomState::new();
        (0..1000)
            .find_map(|attempt| {
                let offset = random.hash_one(attempt) % (CANDIDATES.end - CANDIDATES.start);
                let number = u16::try_from(CANDIDATES.start + offset).ok()?;
                let lock = UdpSocket::bind((Ipv4Addr::LOCALHOST, number)).ok()?;
                TcpListener::bind((Ipv4Addr::LOCALHOST, number)).ok()?;
                Some(Self { number, _lock: lock })
            })
            .expect("no loopback port is free")
    }
}

/// A loopback port on which nothing listens. It stays reserved until this process ends, at the cost of one file
/// descriptor.
pub fn free_port() -> u16 {
    Box::leak(Box::new(Port::reserve())).number
}
