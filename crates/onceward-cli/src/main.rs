//! The `onceward` command.

mod commands;
mod exit;
mod output;
mod process;

use std::process::ExitCode;

use clap::{CommandFactory, Parser, Subcommand};
use clap_complete::Shell;
use onceward_proxy::{Proxy, ProxyFlags, ValidatedConfig};

use crate::commands::common::Common;
use crate::commands::{accept_loss, check, keys, migrate, sweep};
use crate::output::{Output, print_stderr};

const EXIT_CODES: &str = "Exit codes: 0 done, 1 failed, 2 wrong usage, 3 no such key, 4 refused, \
                          5 the key has several records";

/// Makes retries safe: a request with an idempotency key runs once, and every retry gets the first answer.
#[derive(Parser)]
#[command(name = "onceward", version, after_help = EXIT_CODES)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Run the proxy in front of an API
    Proxy(ProxyFlags),
    /// Find keys, and settle those whose outcome is unknown
    #[command(subcommand)]
    Keys(keys::Keys),
    /// Validate the config, show each route's settings, and test the store, the cache and the upstream
    Check(check::Check),
    /// Make or upgrade the store's schema
    Migrate(migrate::Migrate),
    /// Delete the expired records of all namespaces now
    Sweep(Common),
    /// Go on after the store has lost records, so that their retries run AGAIN
    AcceptLoss(accept_loss::AcceptLoss),
    /// Print a shell's completion script
    Completions { shell: Shell },
}

fn main() -> ExitCode {
    let command = Cli::parse().command;
    let outcome = tokio::runtime::Runtime::new().map_err(Into::into).and_then(|runtime| {
        let outcome = runtime.block_on(run(command));
        // Work that outlasted the drain must not delay the exit.
        runtime.shutdown_background();
        outcome
    });
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            print_stderr(format_args!("error: {}\n", exit::describe(&error)));
            exit::code(&error)
        }
    }
}

async fn run(command: Command) -> anyhow::Result<()> {
    match command {
        Command::Proxy(flags) => {
            let config = flags.load()?;
            process::start_logging(&config);
            #[cfg(unix)]
            process::adjust_limits()?;
            process::return_memory_promptly();
            let proxy = Proxy::open(ValidatedConfig::new(&config).await?).await?;
            proxy.serve(process::stop_signal()?).await
        }
        Command::Keys(keys) => keys.run().await,
        Command::Check(check) => check.run().await,
        Command::Migrate(migrate) => migrate.run().await,
        Command::Sweep(common) => sweep::run(common).await,
        Command::AcceptLoss(accept) => accept.run().await,
        Command::Completions { shell } => {
            // The generator panics when a write fails.
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "onceward", &mut script);
            Output::new(false).verbatim(script)
        }
    }
}
