//! The proxy, through the real binary.

#[path = "../support/mod.rs"]
mod support;

mod auth;
mod cache;
mod callers;
mod connections;
mod cors;
mod failures;
mod forwarding;
mod http2;
mod jwt;
mod key_spaces;
#[cfg(target_os = "linux")]
mod limits;
mod recovery;
mod retries;
mod start_up;
mod stores;
mod wire;
