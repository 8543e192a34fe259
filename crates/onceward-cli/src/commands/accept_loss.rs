//! `onceward accept-loss`.

use anyhow::Context;
use clap::Args;
use serde_json::json;

use super::common::Common;
use super::store;
use crate::exit::Exit;

#[derive(Args)]
pub(crate) struct AcceptLoss {
    /// Confirm that operations whose records are lost may run again
    #[arg(long, short)]
    yes: bool,
    #[command(flatten)]
    common: Common,
}

impl AcceptLoss {
    pub(crate) async fn run(self) -> anyhow::Result<()> {
        let (engine, config, mut output) = self.common.open().await?;
        let place = store::place(&engine, &config);
        if !self.yes {
            return Err(Exit::Refused.because(format!(
                "a retry of any key that was lost {place} would run again; restore the store if you can, or give --yes"
            )));
        }
        engine.admin().accept_loss().await.context("the store failed, so run this again")?;
        let text = format!("Accepted the loss of records {place}. Running instances resume within seconds.");
        output.report(json!({ "store": engine.store().location(), "namespace": config.namespace() }), text)
    }
}
