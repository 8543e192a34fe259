//! Runs the benchmark's suites on loopback, prints their tables, and can write them into `docs/performance.md`.

mod bodies;
mod calls;
mod chart;
mod fingerprints;
mod grpc;
mod load;
mod report;
mod rig;
mod rounds;
mod scale;
mod shapes;
mod soak;
mod targets;

use clap::{Parser, ValueEnum};

use crate::rig::Rig;

#[derive(Parser)]
struct Options {
    /// The suites to run
    #[arg(default_value = "targets")]
    suites: Vec<Suite>,
    /// How many times each variant is run, in turn; the median counts
    #[arg(long, default_value_t = 3, value_parser = clap::value_parser!(u32).range(1..=100))]
    rounds: u32,
    /// How long each run takes, in seconds
    #[arg(long, default_value_t = 3, value_parser = clap::value_parser!(u32).range(1..=600))]
    seconds: u32,
    /// Only the rows whose label holds this text
    #[arg(long, default_value = "", conflicts_with = "write")]
    only: String,
    /// The size of the large table in the scale suite
    #[arg(long, default_value_t = 10_000_000)]
    records: usize,
    /// The length of the soak suite
    #[arg(long, default_value_t = 10, value_parser = clap::value_parser!(u32).range(2..=600))]
    minutes: u32,
    /// Write the results into docs/performance.md
    #[arg(long)]
    write: bool,
}

#[derive(Clone, Copy, Debug, ValueEnum)]
enum Suite {
    /// New keys and replays on each store, beside the peer, the SQL baseline and nginx
    Targets,
    /// Other modes, numbers of connections and sizes of body, and memory
    Shapes,
    /// The canonical JSON fingerprint
    Fingerprints,
    /// The ways in that are not HTTP, and the operators' calls
    Calls,
    /// New keys in a large table
    Scale,
    /// A long run with a short ttl
    Soak,
}

fn main() -> anyhow::Result<()> {
    let options = Options::parse();
    anyhow::ensure!(!cfg!(debug_assertions), "an unoptimised build measures nothing; add --release");
    for suite in &options.suites {
        let rig = Rig::new()?;
        let text = match suite {
            Suite::Targets => targets::run(&rig, &options)?,
            Suite::Shapes => shapes::run(&rig, &options)?,
            Suite::Fingerprints => fingerprints::run(&options),
            Suite::Calls => calls::run(&rig, &options)?,
            Suite::Scale => scale::run(&rig, &options)?,
            Suite::Soak => soak::run(&rig, &options)?,
        };
        println!("{text}");
        if options.write {
            report::write_section(&format!("{suite:?}").to_lowercase(), &text)?;
        }
    }
    Ok(())
}
