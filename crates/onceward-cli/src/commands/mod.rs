//! The commands for operators.

pub(crate) mod accept_loss;
pub(crate) mod check;
pub(crate) mod keys;
pub(crate) mod migrate;
mod output;
mod store;
pub(crate) mod sweep;

use std::process::ExitCode;

use clap::Args;
use onceward::admin::AdminError;

pub(crate) use self::output::{Output, defused};
pub(crate) use self::store::describe;
use onceward_proxy::config::{Config, StoreFlags};

/// The flags of every command that works on the store.
#[derive(Args)]
#[command(next_help_heading = "Store and output")]
pub(crate) struct Common {
    #[command(flatten)]
    store: StoreFlags,
    /// Print JSON in place of text
    #[arg(long)]
    json: bool,
}

impl Common {
    fn load(self) -> anyhow::Result<(Config, Output)> {
        Ok((self.store.load()?, Output::new(self.json)))
    }
}

/// The exit codes that scripts can tell from a plain failure, which is 1.
#[derive(Clone, Copy, Debug)]
enum Exit {
    /// Also what clap gives.
    Usage = 2,
    NotFound = 3,
    Refused = 4,
    Ambiguous = 5,
}

#[derive(Debug)]
struct Stop(Exit, String);

impl Exit {
    fn because(self, message: impl Into<String>) -> anyhow::Error {
        Stop(self, message.into()).into()
    }
}

impl std::fmt::Display for Stop {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.1)
    }
}

impl std::error::Error for Stop {}

/// Tells a change that was refused from one that may have been made.
fn unchanged(error: AdminError) -> anyhow::Error {
    match error {
        AdminError::Store(cause) => {
            anyhow::anyhow!("{cause}; the change may have been made, so look at the key again")
        }
        refusal => Exit::Refused.because(refusal.to_string()),
    }
}

pub(crate) fn exit_code(error: &anyhow::Error) -> ExitCode {
    error.downcast_ref().map_or(ExitCode::FAILURE, |Stop(exit, _)| ExitCode::from(*exit as u8))
}
