//! The API behind the proxies. It knows nothing of idempotency: each call that does not fail is an effect.

use std::sync::{Arc, mpsc};
use std::time::Duration;

use anyhow::Context;
use axum::Router;
use axum::extract::{Path, State};
use axum::http::{HeaderMap, StatusCode};
use axum::routing::post;
use parking_lot::Mutex;
use rand::rngs::SmallRng;
use rand::{RngExt, SeedableRng};
use tokio::net::TcpListener;
use tokio::sync::oneshot;
use tokio::time::sleep;

use crate::campaign::{Histories, WAIT_TIMEOUT};

/// The body with which the upstream reports failure.
pub(crate) const FAILURE: &str = "the upstream failed, and did nothing";
/// The header in which a client names the proxy that it chose. It is one that may differ between retries.
pub(crate) const THROUGH: &str = "user-agent";

pub(crate) struct Upstream {
    histories: Histories,
    trap: Mutex<Option<Trap>>,
    seed: u64,
    lease: Duration,
}

struct Trap {
    proxy: String,
    sprung: mpsc::Sender<Caught>,
}

/// A request whose effect has happened. Its answer is withheld until this is dropped.
pub(crate) struct Caught {
    _release: oneshot::Sender<()>,
}

impl Upstream {
    /// Serves on a loopback port until the runtime ends.
    pub(crate) async fn start(
        histories: Histories,
        seed: u64,
        lease: Duration,
    ) -> anyhow::Result<(Arc<Self>, u16)> {
        let upstream = Arc::new(Self { histories, trap: Mutex::new(None), seed, lease });
        let listener = TcpListener::bind("127.0.0.1:0").await?;
        let port = listener.local_addr()?.port();
        let routes = Router::new().route("/charges/{key}", post(charge)).with_state(upstream.clone());
        tokio::spawn(axum::serve(listener, routes).into_future());
        Ok((upstream, port))
    }

    /// Blocks until the next effect that comes through this proxy.
    pub(crate) fn catch(&self, proxy: usize) -> anyhow::Result<Caught> {
        let (sprung, caught) = mpsc::channel();
        *self.trap.lock() = Some(Trap { proxy: proxy.to_string(), sprung });
        caught
            .recv_timeout(WAIT_TIMEOUT)
            .with_context(|| format!("no new request gets through proxy {proxy}"))
    }

    /// Logs a failure or an effect, and says what to answer and after how long.
    fn run(&self, key: usize) -> (StatusCode, String, Duration) {
        let mut histories = self.histories.lock();
        let Some(history) = histories.get_mut(key) else {
            return (StatusCode::NOT_FOUND, "no such key was sent".into(), Duration::ZERO);
        };
        let call = (u64::from(history.failures) << 32) + key as u64;
        let mut random = SmallRng::seed_from_u64(self.seed.rotate_left(40) ^ !call);
        // The slow ones keep their keys only by renewing.
        let is_slow = random.random_bool(0.005);
        let delay =
            if is_slow { self.lease * 3 / 2 } else { Duration::from_millis(random.random_range(0..20)) };
        // A failure after an effect would hide that the key ran again.
        if history.effects.is_empty() && random.random_bool(0.05) {
            history.failures += 1;
            return (StatusCode::TOO_MANY_REQUESTS, FAILURE.into(), delay);
        }
        let receipt =
            format!("effect {} of key {key}: {:x}", history.effects.len() + 1, random.random::<u64>());
        history.effects.push(receipt.clone());
        (StatusCode::CREATED, receipt, delay)
    }
}

async fn charge(
    State(upstream): State<Arc<Upstream>>,
    Path(key): Path<usize>,
    headers: HeaderMap,
    _body: String,
) -> (StatusCode, String) {
    let (status, answer, delay) = upstream.run(key);
    let is_wanted = |trap: &mut Trap| {
        status.is_success() && headers.get(THROUGH).is_some_and(|proxy| *proxy == trap.proxy)
    };
    let trap = upstream.trap.lock().take_if(is_wanted);
    if let Some(trap) = trap {
        let (release, released) = oneshot::channel();
        drop(trap.sprung.send(Caught { _release: release }));
        let _ = released.await;
    }
    sleep(delay).await;
    (status, answer)
}
