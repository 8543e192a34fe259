//! The `onceward` command.

mod config;
mod logging;
mod proxy;
mod setup;

use std::process::ExitCode;

use clap::{Parser, Subcommand};

use crate::config::ProxyFlags;

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// Makes retries safe: a request with an idempotency key runs once, and every retry gets the first answer.
#[derive(Parser)]
#[command(name = "onceward", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Run the proxy in front of an API
    Proxy(ProxyFlags),
}

fn main() -> ExitCode {
    let command = Cli::parse().command;
    let outcome = tokio::runtime::Runtime::new().map_err(Into::into).and_then(|runtime| {
        let outcome = runtime.block_on(run(command));
        // Work that outlasted the drain must not hold the exit up.
        runtime.shutdown_background();
        outcome
    });
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}

async fn run(command: Command) -> anyhow::Result<()> {
    match command {
        Command::Proxy(flags) => proxy::run(flags.load()?).await,
    }
}
