//! Throwaway real servers for tests, the fault campaign and the benchmark.
//!
//! Each server has a loopback port and a temporary folder of its own, keeps every acknowledged write through a
//! crash, and is ready when `start` returns. It stops when it is dropped, and also when this process ends without
//! dropping it. All calls block, and panic with the cause when they fail.
//!
//! Programs are looked for in the folders that `ONCEWARD_TEST_BIN` lists (separated by colons), then on `PATH`, then
//! where Debian puts them. `ONCEWARD_TEST_MYSQL` chooses between `mariadbd` and `mysqld` where both are installed.

mod galera;
mod mysql;
mod nats;
mod pgbouncer;
mod port;
mod postgres;
mod postgres_pair;
mod process;
mod program;
mod redis;
mod redis_groups;
mod relay;
mod server;
mod watchdog;

use std::time::{Duration, Instant};

pub use self::galera::Galera;
pub use self::mysql::Mysql;
pub use self::nats::Nats;
pub use self::pgbouncer::PgBouncer;
pub use self::port::free_port;
pub use self::postgres::Postgres;
pub use self::postgres_pair::PostgresPair;
pub use self::process::{Process, Signal};
pub use self::redis::Redis;
pub use self::redis_groups::{RedisCluster, RedisSentinel};
pub use self::relay::Relay;

/// The password in the URLs of [`Postgres`] and [`Mysql`], for tests that it reaches no log.
pub const PASSWORD: &str = "throwaway-s3cret";

/// How long anything may take. It is generous because tests share their cores with compilers.
const WAIT_TIMEOUT: Duration = Duration::from_secs(120);

/// Polls until `condition` holds, and says whether it did in time.
fn eventually(mut condition: impl FnMut() -> bool) -> bool {
    let deadline = Instant::now() + WAIT_TIMEOUT;
    while !condition() {
        if Instant::now() > deadline {
            return false;
        }
        std::thread::sleep(Duration::from_millis(20));
    }
    true
}

/// Polls until `condition` holds.
///
/// # Panics
/// After two minutes, saying `what` was awaited.
#[track_caller]
pub fn wait_until(what: &str, condition: impl FnMut() -> bool) {
    assert!(eventually(condition), "waited {WAIT_TIMEOUT:?} in vain until {what}");
}
