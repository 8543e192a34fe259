//! What tests of the real binary share: a scripted upstream, a proxy launcher and a small client. All calls block.

#![allow(dead_code, unused_imports, reason = "each test binary uses a part")]

mod client;
mod proxy;
mod upstream;

use std::sync::LazyLock;
use std::sync::atomic::{AtomicU64, Ordering};

use tokio::runtime::{Builder, Runtime};

pub(crate) use self::client::{Call, Pending, Reply};
pub(crate) use self::proxy::{Launch, Proxy, World, onceward};
pub(crate) use self::upstream::{Rest, Script, Seen, Upstream};

/// Runs the upstreams and the clients' connections.
pub(crate) static RUNTIME: LazyLock<Runtime> =
    LazyLock::new(|| Builder::new_multi_thread().worker_threads(2).enable_all().build().unwrap());

/// A key that this process has not used yet.
pub(crate) fn new_key() -> String {
    static NEXT: AtomicU64 = AtomicU64::new(0);
    format!("key-{:08}", NEXT.fetch_add(1, Ordering::Relaxed))
}
