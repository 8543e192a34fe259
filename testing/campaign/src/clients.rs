//! Clients that retry, send duplicates at once and hang up.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use futures_util::future::join_all;
use futures_util::{StreamExt, stream};
use parking_lot::Mutex;
use rand::rngs::SmallRng;
use rand::{RngExt, SeedableRng};
use reqwest::StatusCode;
use tokio::sync::Semaphore;
use tokio::task::JoinSet;
use tokio::time::{MissedTickBehavior, interval, sleep};

use crate::PROXIES;
use crate::campaign::{Histories, WAIT_TIMEOUT};
use crate::history::{End, History};
use crate::upstream::{FAILURE, THROUGH};

const RETRYABLE: [&str; 4] = ["in_progress", "store_unavailable", "overloaded", "upstream_unreachable"];
const REQUESTS_PER_PROXY: usize = 64;
const OPEN_KEYS: usize = 1000;
/// Longer than a proxy may take to answer when its store fails.
const TIMEOUT: Duration = Duration::from_secs(15);
/// How long a proxy waits for its store before it answers with a result that is not stored.
const STORE_TIMEOUT: Duration = Duration::from_secs(4);
const FIRST_PAUSE: Duration = Duration::from_millis(10);
const MAX_PAUSE: Duration = Duration::from_millis(500);

pub(crate) struct Clients {
    http: reqwest::Client,
    routes: [Route; PROXIES],
    histories: Histories,
    seed: u64,
    /// How many requests ended in each way.
    tally: Mutex<BTreeMap<&'static str, u64>>,
    has_given_up: AtomicBool,
}

struct Route {
    port: u16,
    /// Each proxy has its own, so the others keep working while one is frozen. The queue is fair, so no key starves.
    slots: Semaphore,
    /// When the newest request was sent that this proxy ran to its end.
    newest_served: Mutex<Option<Instant>>,
    /// The keys that it has lately answered so late that their results may not be stored.
    late: Mutex<Vec<usize>>,
}

enum Answer {
    Fresh(String),
    Replayed(String),
    Unknown,
    Retry(&'static str),
    Surprise(String),
}

impl Clients {
    pub(crate) fn new(ports: [u16; PROXIES], histories: Histories, seed: u64) -> anyhow::Result<Self> {
        let route = |port| Route {
            port,
            slots: Semaphore::new(REQUESTS_PER_PROXY),
            newest_served: Mutex::new(None),
            late: Mutex::default(),
        };
        Ok(Self {
            http: reqwest::Client::builder().no_proxy().build()?,
            routes: ports.map(route),
            histories,
            seed,
            tally: Mutex::default(),
            has_given_up: AtomicBool::new(false),
        })
    }

    /// Starts `rate` new keys a second until `enough` says so of their number, and then lets them end.
    pub(crate) async fn load(self: Arc<Self>, rate: u32, enough: impl Fn(usize) -> bool) {
        let per_tick = rate.div_ceil(50);
        let mut ticks = interval(Duration::from_secs(1) * per_tick / rate);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Skip);
        let mut open = JoinSet::new();
        for key in (0..).take_while(|&key| !enough(key) && !self.has_given_up()) {
            if key % per_tick as usize == 0 {
                ticks.tick().await;
            }
            while open.try_join_next().is_some() {}
            if open.len() >= OPEN_KEYS {
                open.join_next().await;
            }
            self.histories.lock().push(History::default());
            open.spawn(self.clone().send_new(key));
        }
        open.join_all().await;
    }

    /// Sends every key again until it is replayed or unknown. One that was released runs first.
    pub(crate) async fn last_pass(&self) {
        // The key that ended the load early is in its history, and the others can still be checked.
        self.has_given_up.store(false, Ordering::Relaxed);
        let settle = async |key| {
            let mut answer = self.insist(key, key).await;
            if let Answer::Fresh(_) = answer {
                answer = self.insist(key, key + 1).await;
            }
            self.histories.lock()[key].end = match answer {
                Answer::Replayed(result) => End::Replayed(result),
                Answer::Unknown => End::Unknown,
                _ => End::Unsettled,
            };
        };
        let keys = (0..self.keys()).take_while(|_| !self.has_given_up());
        stream::iter(keys).for_each_concurrent(REQUESTS_PER_PROXY * 2, settle).await;
    }

    pub(crate) fn keys(&self) -> usize {
        self.histories.lock().len()
    }

    pub(crate) fn tally(&self) -> BTreeMap<&'static str, u64> {
        self.tally.lock().clone()
    }

    /// Whether a key was retried in vain for so long that the campaign has failed.
    pub(crate) fn has_given_up(&self) -> bool {
        self.has_given_up.load(Ordering::Relaxed)
    }

    /// How many proxies have run a request that was sent after this time.
    pub(crate) fn serving_since(&self, time: Instant) -> usize {
        self.routes.iter().filter(|route| *route.newest_served.lock() > Some(time)).count()
    }

    /// Ends a fault. The late results of a proxy that was killed in it may be lost, and no others.
    pub(crate) fn settle_late_results(&self, was_killed: impl Fn(usize) -> bool) {
        for (proxy, route) in self.routes.iter().enumerate() {
            for key in std::mem::take(&mut *route.late.lock()) {
                self.histories.lock()[key].died_unstored |= was_killed(proxy);
            }
        }
    }

    async fn send_new(self: Arc<Self>, key: usize) {
        let mut random = SmallRng::seed_from_u64(self.seed.rotate_left(40) ^ key as u64);
        let first = random.random_range(0..PROXIES);
        if random.random_bool(0.1) {
            self.send(key, first, Duration::from_millis(random.random_range(1..15))).await;
        }
        // One more than there are proxies, so that two copies meet in one of them.
        let copies = if random.random_bool(0.15) { PROXIES + 1 } else { 1 };
        join_all((0..copies).map(|copy| self.insist(key, first + copy))).await;
    }

    /// Tries the proxies in turn until one gives a final answer, or the time runs out.
    async fn insist(&self, key: usize, mut turn: usize) -> Answer {
        let (started, mut pause) = (Instant::now(), FIRST_PAUSE);
        loop {
            let answer = self.send(key, turn % PROXIES, TIMEOUT).await;
            let Answer::Retry(reason) = answer else { return answer };
            if started.elapsed() > WAIT_TIMEOUT {
                self.histories.lock()[key].surprise = Some(format!("still {reason} after {WAIT_TIMEOUT:?}"));
                self.has_given_up.store(true, Ordering::Relaxed);
                return answer;
            }
            sleep(pause).await;
            (turn, pause) = (turn + 1, MAX_PAUSE.min(pause * 2));
        }
    }

    /// Sends one request when its turn comes, and enters its answer in the history.
    async fn send(&self, key: usize, proxy: usize, timeout: Duration) -> Answer {
        let route = &self.routes[proxy];
        let _slot = route.slots.acquire().await;
        let sent = Instant::now();
        let request = self.http.post(format!("http://127.0.0.1:{}/charges/{key}", route.port));
        let request = request.header("idempotency-key", key).header(THROUGH, proxy).timeout(timeout);
        let request =
            request.header("content-type", "application/json").body(format!(r#"{{"cents":{key}}}"#));
        let answer = Answer::to(request).await.unwrap_or_else(|error| {
            Answer::Retry(if error.is_timeout() { "hung up" } else { "connection lost" })
        });
        *self.tally.lock().entry(answer.name()).or_default() += 1;
        if let Answer::Fresh(_) = answer {
            let mut newest = route.newest_served.lock();
            *newest = Some(sent).max(*newest);
            if sent.elapsed() >= STORE_TIMEOUT {
                route.late.lock().push(key);
            }
        }
        let history = &mut self.histories.lock()[key];
        match &answer {
            Answer::Fresh(result) | Answer::Replayed(result) if !history.acknowledged.contains(result) => {
                history.acknowledged.push(result.clone());
            }
            Answer::Surprise(text) => history.surprise = Some(text.clone()),
            _ => {}
        }
        answer
    }
}

impl Answer {
    async fn to(request: reqwest::RequestBuilder) -> reqwest::Result<Self> {
        let response = request.send().await?;
        let (status, is_replay) = (response.status(), response.headers().contains_key("idempotent-replayed"));
        let body = response.text().await?;
        if status == StatusCode::CREATED {
            return Ok(if is_replay { Self::Replayed(body) } else { Self::Fresh(body) });
        }
        if body == FAILURE && !is_replay {
            return Ok(Self::Retry("upstream failure"));
        }
        let problem: serde_json::Value = serde_json::from_str(&body).unwrap_or_default();
        Ok(match RETRYABLE.into_iter().find(|&code| problem["code"] == code) {
            Some(code) => Self::Retry(code),
            None if problem["code"] == "outcome_unknown" => Self::Unknown,
            None => Self::Surprise(format!("{status} {body}")),
        })
    }

    fn name(&self) -> &'static str {
        match self {
            Self::Fresh(_) => "ran",
            Self::Replayed(_) => "replayed",
            Self::Unknown => "outcome_unknown",
            Self::Retry(reason) => reason,
            Self::Surprise(_) => "unexpected",
        }
    }
}
