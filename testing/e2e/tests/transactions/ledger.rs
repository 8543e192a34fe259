//! Transfers through two real processes that are killed at random.
//!
//! `ONCEWARD_LEDGER_TRANSFERS`, `ONCEWARD_LEDGER_KILLS` and `ONCEWARD_LEDGER_SEED` set its size and its seed.

use std::process::Command;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use futures_util::future::join_all;
use futures_util::{StreamExt, stream};
use onceward_e2e::Backend;
use onceward_servers::{Process, free_port};
use onceward_sql::{MysqlStore, PostgresStore, SqliteStore};
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

use crate::bench::Bench;

const ACCOUNTS: usize = 100;
const OPENING_BALANCE: i64 = 1_000_000;
/// Each is sent three times at once.
const TRANSFERS_AT_ONCE: usize = 8;
const STALL_TIMEOUT: Duration = Duration::from_secs(120);

struct Transfer {
    from: usize,
    to: usize,
    cents: i64,
}

struct Clients {
    http: reqwest::Client,
    ports: [u16; 2],
    finished: AtomicU64,
    /// Requests that a kill cut off after they had connected.
    cut_off: AtomicU64,
}

fn setting(name: &str, default: u64) -> u64 {
    let name = format!("ONCEWARD_LEDGER_{name}");
    std::env::var(&name)
        .map_or(default, |text| text.parse().unwrap_or_else(|_| panic!("{name} is no number")))
}

fn start_bank(url: &str, port: u16) -> Process {
    let bank = Process::spawn(Command::new(env!("CARGO_BIN_EXE_bank")).args([url, &port.to_string()]));
    bank.wait_for_log("listening");
    bank
}

impl Clients {
    /// Retries, with each process in turn, until it has a receipt.
    async fn send(&self, number: usize, Transfer { from, to, cents }: &Transfer, first_bank: usize) -> i64 {
        let started = Instant::now();
        for port in self.ports.iter().cycle().skip(first_bank) {
            let request = self.http.post(format!("http://127.0.0.1:{port}/{number}/{from}/{to}/{cents}"));
            let answer = async {
                let response = request.header("Idempotency-Key", number).send().await?;
                Ok::<_, reqwest::Error>((response.status().as_u16(), response.text().await?))
            };
            let answer = answer.await;
            match &answer {
                Ok((200, receipt)) => return receipt.parse().unwrap(),
                Ok((409 | 503, _)) => {}
                Ok(other) => panic!("transfer {number} got {other:?}"),
                Err(error) => _ = self.cut_off.fetch_add(u64::from(!error.is_connect()), Relaxed),
            }
            assert!(started.elapsed() < STALL_TIMEOUT, "transfer {number} is stuck at {answer:?}");
            tokio::time::sleep(Duration::from_millis(5)).await;
        }
        unreachable!("the ports cycle")
    }

    async fn transfer(&self, number: usize, transfer: &Transfer) -> i64 {
        let receipts = join_all((0..3).map(|copy| self.send(number, transfer, (number + copy) % 2))).await;
        assert_eq!(receipts, [receipts[0]; 3], "the answers for transfer {number} differ");
        self.finished.fetch_add(1, Relaxed);
        receipts[0]
    }
}

async fn every_transfer_is_applied_exactly_once<S: Backend>() {
    let (count, kills, seed) = (setting("TRANSFERS", 300), setting("KILLS", 6), setting("SEED", 1));
    let (bench, mut random) = (Bench::<S>::new(None).await, StdRng::seed_from_u64(seed));
    let accounts = Vec::from_iter((0..ACCOUNTS).map(|id| format!("({id}, {OPENING_BALANCE})"))).join(", ");
    bench.query("CREATE TABLE accounts (id INT PRIMARY KEY, balance BIGINT NOT NULL)").await;
    bench.query("CREATE TABLE transfers (number BIGINT NOT NULL, receipt BIGINT NOT NULL)").await;
    bench.query(&format!("INSERT INTO accounts VALUES {accounts}")).await;
    let transfers = Vec::from_iter((0..count).map(|_| Transfer {
        from: random.random_range(0..ACCOUNTS),
        to: random.random_range(0..ACCOUNTS),
        cents: random.random_range(1..10_000),
    }));
    // After how many transfers which process is killed.
    let mut plan =
        Vec::from_iter((0..kills).map(|_| (random.random_range(0..count), random.random_range(0..2))));
    plan.sort_unstable();

    let clients = Clients {
        http: reqwest::Client::builder().no_proxy().timeout(STALL_TIMEOUT).build().unwrap(),
        ports: [free_port(), free_port()],
        finished: AtomicU64::new(0),
        cut_off: AtomicU64::new(0),
    };
    let (mut banks, started) = (clients.ports.map(|port| start_bank(&bench.url, port)), Instant::now());
    let sending = stream::iter(transfers.iter().enumerate())
        .map(|(number, transfer)| clients.transfer(number, transfer));
    let killing = async {
        for (after, victim) in plan {
            while clients.finished.load(Relaxed) < after {
                tokio::time::sleep(Duration::from_millis(1)).await;
            }
            // The clients stand still meanwhile, so the load lasts until the last kill.
            banks[victim].kill();
            banks[victim] = start_bank(&bench.url, clients.ports[victim]);
        }
    };
    let (receipts, ()) = tokio::join!(sending.buffered(TRANSFERS_AT_ONCE).collect::<Vec<_>>(), killing);

    let mut balances = [OPENING_BALANCE; ACCOUNTS];
    for Transfer { from, to, cents } in transfers {
        balances[from] -= cents;
        balances[to] += cents;
    }
    let applied = bench.query("SELECT receipt FROM transfers ORDER BY number").await;
    assert!(applied == receipts, "seed {seed}: {} rows do not match the {count} receipts", applied.len());
    assert_eq!(bench.query("SELECT balance FROM accounts ORDER BY id").await, balances, "seed {seed}");
    let cut_off = clients.cut_off.load(Relaxed);
    assert!(kills == 0 || cut_off > 0, "no kill met a request");
    println!(
        "{count} transfers, {kills} kills, {cut_off} requests cut off, seed {seed}, {:.0?}",
        started.elapsed()
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn every_transfer_is_applied_exactly_once_on_sqlite() {
    every_transfer_is_applied_exactly_once::<SqliteStore>().await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs PostgreSQL"]
async fn every_transfer_is_applied_exactly_once_on_postgres() {
    every_transfer_is_applied_exactly_once::<PostgresStore>().await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs MySQL or MariaDB"]
async fn every_transfer_is_applied_exactly_once_on_mysql() {
    every_transfer_is_applied_exactly_once::<MysqlStore>().await;
}
