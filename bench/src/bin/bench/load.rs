//! One run of wrk, checked against the count of executions.

use std::process::Command;

use anyhow::{Context, ensure};
use serde::Deserialize;

use crate::bodies::Body;
use crate::rig::{Running, repository};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Load {
    pub(crate) connections: u64,
    pub(crate) body: Body,
    /// How many keys are sent over and over. With 0, each request has a new one.
    pub(crate) keys: u64,
}

#[derive(Clone, Copy, Debug, Deserialize)]
pub(crate) struct Sample {
    pub(crate) requests: u64,
    micros: u64,
    pub(crate) errors: u64,
    /// Latencies, in microseconds.
    pub(crate) p50: f64,
    pub(crate) p99: f64,
}

impl Sample {
    pub(crate) fn rate(&self) -> f64 {
        self.requests as f64 * 1e6 / self.micros as f64
    }
}

impl Load {
    pub(crate) const NEW_KEYS: Self = Self { connections: 64, body: Body::Payment, keys: 0 };
    pub(crate) const REPLAYS: Self = Self { keys: 1000, ..Self::NEW_KEYS };

    /// Warms the server up, runs the load, and checks that each new key ran once and no replay ran at all.
    pub(crate) fn measure(self, server: &Running, seconds: u32) -> anyhow::Result<Sample> {
        // A lone connection never sends a duplicate of a request that is still in flight.
        let warm_up = if self.keys > 0 { Self { connections: 1, ..self } } else { self };
        warm_up.send(server.port, 1)?;
        for _ in 0..30 {
            if settled(server)? >= self.keys {
                break;
            }
            warm_up.send(server.port, 2)?;
        }
        let before = settled(server)?;
        let sample = self.send(server.port, seconds)?;
        ensure!(
            sample.errors == 0 && sample.requests > 0,
            "{self:?} had failures: {sample:?}\n{:.2000}",
            server.log()
        );
        let ran = settled(server)? - before;
        // wrk does not count the requests that are in flight when it stops.
        let expected =
            if self.keys > 0 { 0..=0 } else { sample.requests..=sample.requests + self.connections };
        ensure!(
            expected.contains(&ran),
            "{self:?}: the handler ran {ran} times for {} requests",
            sample.requests
        );
        Ok(sample)
    }

    pub(crate) fn send(self, port: u16, seconds: u32) -> anyhow::Result<Sample> {
        let body = tempfile::NamedTempFile::new()?;
        std::fs::write(&body, self.body.text())?;
        let path = if self.body == Body::Payment { "pay" } else { "upload" };
        let mut wrk = Command::new("wrk");
        wrk.args([
            "-t1",
            "--timeout=30s",
            &format!("-c{}", self.connections),
            &format!("-d{seconds}s"),
            "-s",
        ]);
        wrk.arg(repository().join("bench/load.lua")).args([&format!("http://127.0.0.1:{port}/{path}"), "--"]);
        wrk.arg(body.path()).args([self.keys.to_string(), rand::random::<u32>().to_string()]);
        let output = wrk.output().context("wrk could not be run; install it")?;
        let last_line = output.stdout.trim_ascii().rsplit(|byte| *byte == b'\n').next().unwrap_or_default();
        serde_json::from_slice(last_line)
            .with_context(|| format!("wrk failed: {}", String::from_utf8_lossy(&output.stderr)))
    }
}

/// The count of executions, once the requests that wrk left behind have run.
fn settled(server: &Running) -> anyhow::Result<u64> {
    let mut count = server.executions()?;
    loop {
        std::thread::sleep(std::time::Duration::from_millis(150));
        if std::mem::replace(&mut count, server.executions()?) == count {
            return Ok(count);
        }
    }
}
