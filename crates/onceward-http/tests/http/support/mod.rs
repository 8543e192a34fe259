//! One application, served by each framework on a loopback socket, and a client for it.

mod app;
mod client;
mod server;

use std::time::Duration;

pub(crate) use self::client::{Call, Reply, exchange, keyless, post};
pub(crate) use self::server::{Framework, Server, User};

/// Only a failing test waits this long.
pub(crate) const TIMEOUT: Duration = Duration::from_secs(60);

pub(crate) async fn until(holds: impl Fn() -> bool) {
    let polling = async {
        while !holds() {
            tokio::time::sleep(Duration::from_millis(2)).await;
        }
    };
    tokio::time::timeout(TIMEOUT, polling).await.expect("the condition never came to hold");
}

/// Makes each `async fn(Framework)` a test for axum and one for actix-web.
macro_rules! on_both {
    ($($rule:ident),* $(,)?) => {
        mod axum {
            $(#[tokio::test] async fn $rule() { super::$rule($crate::support::Framework::Axum).await })*
        }
        mod actix {
            $(#[tokio::test] async fn $rule() { super::$rule($crate::support::Framework::Actix).await })*
        }
    };
}
pub(crate) use on_both;
