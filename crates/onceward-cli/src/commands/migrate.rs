//! `onceward migrate`.

use anyhow::Context;
use clap::Args;
use onceward::store::Store;
use onceward_sql::SqlStore;
use onceward_stores::Kind;
use serde_json::json;

use super::common::Common;
use super::store;
use crate::output::print_stderr;

const NO_SCHEMA: &str = "Redis has no schema, so there is nothing to migrate.";

#[derive(Args)]
pub(crate) struct Migrate {
    /// Print the SQL for an administrator to apply, and connect to nothing
    #[arg(long)]
    print: bool,
    #[command(flatten)]
    common: Common,
}

impl Migrate {
    pub(crate) async fn run(self) -> anyhow::Result<()> {
        let (config, mut output) = self.common.load()?;
        match (store::persistent_kind(&config)?, self.print) {
            // The output may be on its way to a SQL client.
            (Kind::Redis, true) if !output.is_json => {
                print_stderr(format_args!("{NO_SCHEMA}\n"));
                Ok(())
            }
            (Kind::Redis, _) => output.report(json!({ "schema": "none" }), NO_SCHEMA),
            (Kind::Sql | Kind::Memory, true) => {
                let script = SqlStore::ddl(config.store_url()).context("store")?;
                if output.is_json {
                    output.report(json!({ "sql": script }), "")
                } else {
                    output.verbatim(script)
                }
            }
            (Kind::Sql | Kind::Memory, false) => {
                let location = SqlStore::open(config.store_url()).await?.location();
                let text = format!("The schema of {location} is up to date.");
                output.report(json!({ "schema": "current", "store": location }), text)
            }
        }
    }
}
