//! The flags of every command that works on the store.

use clap::Args;
use onceward::Engine;
use onceward_proxy::{Config, StoreFlags};

use super::store;
use crate::output::Output;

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
    pub(super) fn load(self) -> anyhow::Result<(Config, Output)> {
        Ok((self.store.load()?, Output::new(self.json)))
    }

    pub(super) async fn open(self) -> anyhow::Result<(Engine, Config, Output)> {
        let (config, output) = self.load()?;
        Ok((store::open_engine(&config).await?, config, output))
    }
}
