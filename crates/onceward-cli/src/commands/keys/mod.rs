//! `onceward keys`: finding keys, and settling them.

mod answer;
mod list;
mod release;
mod resolve;
mod selection;
mod target;
mod view;

use clap::{Args, Subcommand};
use onceward::admin::KeyState;
use serde_json::json;

use self::target::Target;
use crate::commands::common::Common;
use crate::exit::change_failed;

#[derive(Subcommand)]
pub(crate) enum Keys {
    /// List keys, a page at a time
    List(list::List),
    /// Show each record of a key: its operation, route, state, attempt and times
    Show(OneKey),
    /// Settle unknown keys: it did not happen, so a retry runs
    Release(release::Release),
    /// Settle an unknown key: it did happen, and retries get this answer
    Resolve(resolve::Resolve),
    /// Drop a done key and its cached copy, so that a retry runs AGAIN
    Forget(OneKey),
}

#[derive(Args)]
pub(crate) struct OneKey {
    #[command(flatten)]
    target: Target,
    #[command(flatten)]
    common: Common,
}

impl Keys {
    pub(crate) async fn run(self) -> anyhow::Result<()> {
        match self {
            Self::List(list) => list.run().await,
            Self::Show(key) => key.show().await,
            Self::Release(release) => release.run().await,
            Self::Resolve(resolve) => resolve.run().await,
            Self::Forget(key) => key.forget().await,
        }
    }
}

impl OneKey {
    async fn show(self) -> anyhow::Result<()> {
        let (engine, config, mut output) = self.common.open().await?;
        let records = self.target.all(&engine, &config).await?;
        let text = records.iter().map(view::details).collect::<Vec<_>>().join("\n");
        output.report(json!({ "keys": records }), text)
    }

    async fn forget(self) -> anyhow::Result<()> {
        let (engine, config, mut output) = self.common.open().await?;
        let info = self.target.one(&engine, &config).await?;
        engine.admin().forget(&info).await.map_err(change_failed)?;
        let copies = match (info.state, &config.cache) {
            (KeyState::Failed | KeyState::Released, _) => "",
            (_, Some(_)) => " A copy in another process's memory lives on for up to a minute.",
            (_, None) => " No cache is set here: if the application has one, its copy lives on.",
        };
        let text = format!("Forgot {}: a retry runs again.{copies}", view::name(&info));
        output.report(json!({ "forgotten": info }), text)
    }
}
