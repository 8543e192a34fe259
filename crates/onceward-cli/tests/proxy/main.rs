//! The proxy, through the real binary.

#[path = "../support/mod.rs"]
mod support;

mod retries;
