//! The fault campaign: real proxies on a real store are broken under load, and the promise is checked for every key.

mod campaign;
mod clients;
mod faults;
mod history;
mod proxies;
mod schedule;
mod store;
mod upstream;

use std::path::PathBuf;
use std::process::{Command, ExitCode};

use anyhow::{Context, ensure};
use clap::{Args, Parser, value_parser};

use crate::store::Kind;

/// How many proxies share the store.
const PROXIES: usize = 3;

/// Breaks three Onceward proxies and their store under load, all on loopback, and checks that no effect happens twice
/// and no acknowledged result is lost. It exits with 1 if the promise was broken.
#[derive(Parser)]
struct Cli {
    /// The `onceward` binary [default: built from this checkout]
    #[arg(long, env = "ONCEWARD_BIN", value_name = "FILE")]
    bin: Option<PathBuf>,
    /// The stores to run on, one after the other
    #[arg(
        long,
        value_delimiter = ',',
        default_value = "sqlite,postgres,postgres-standby,pgbouncer,mysql,redis,redis-sentinel"
    )]
    stores: Vec<Kind>,
    #[command(flatten)]
    settings: Settings,
}

#[derive(Args)]
struct Settings {
    /// The least number of keys for each store; new keys keep coming until the last fault is over
    #[arg(long, default_value_t = 100_000, value_parser = value_parser!(u32).range(1..=10_000_000))]
    keys: u32,
    /// The number of faults for each store
    #[arg(long, default_value_t = 100, value_parser = value_parser!(u32).range(..=10_000))]
    faults: u32,
    /// The percentage of faults during which a second one strikes
    #[arg(long, default_value_t = 50, value_parser = value_parser!(u32).range(..=100))]
    overlap: u32,
    /// New keys a second, at most
    #[arg(long, default_value_t = 1000, value_parser = value_parser!(u32).range(1..=100_000))]
    rate: u32,
    /// The proxies' lease in milliseconds; faults outlast it
    #[arg(long, default_value_t = 500, value_parser = value_parser!(u64).range(50..=10_000))]
    lease_ms: u64,
    /// Chooses the faults' victims and lengths, and how each key is sent and answered, but not the timing
    #[arg(long, default_value_t = 1)]
    seed: u64,
    /// The proxies' `on_unknown`; `rerun` repeats effects, so the campaign must then fail
    #[arg(long, default_value = "hold", value_parser = ["hold", "rerun"])]
    on_unknown: String,
}

fn main() -> anyhow::Result<ExitCode> {
    let cli = Cli::parse();
    let bin = match cli.bin {
        Some(bin) => {
            bin.canonicalize().with_context(|| format!("no onceward binary at {}", bin.display()))?
        }
        None => build_onceward()?,
    };
    let mut is_kept = true;
    for kind in cli.stores {
        let report =
            campaign::run(&bin, kind, &cli.settings).with_context(|| format!("the campaign on {kind}"))?;
        println!("{report}");
        is_kept &= report.is_clean();
    }
    Ok(if is_kept { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

/// Builds it in the profile of this program, and so beside it.
fn build_onceward() -> anyhow::Result<PathBuf> {
    let this = std::env::current_exe()?;
    let target = this.ancestors().nth(2).context("this program is not in a target folder; give --bin")?;
    let status = Command::new(env!("CARGO"))
        .current_dir(env!("CARGO_MANIFEST_DIR"))
        .args(["build", "--package", "onceward-cli", "--target-dir"])
        .arg(target)
        .args((!cfg!(debug_assertions)).then_some("--release"))
        .status()
        .context("cargo does not start; give --bin")?;
    ensure!(status.success(), "onceward-cli does not build");
    Ok(this.with_file_name("onceward"))
}
