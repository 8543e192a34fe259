//! `onceward sweep`.

use std::io::{IsTerminal, Write, stderr};

use anyhow::Context;
use onceward_stores::Kind;
use serde_json::json;

use super::common::Common;
use super::store;
use crate::output::pluralize;

pub(crate) async fn run(common: Common) -> anyhow::Result<()> {
    let (engine, config, mut output) = common.open().await?;
    let progress = |line: &str| {
        if stderr().is_terminal() {
            let _ = write!(stderr(), "\r{line:40}\r");
        }
    };
    let mut swept = 0;
    let outcome = engine
        .admin()
        .sweep(|so_far| {
            swept = so_far;
            progress(&format!("{so_far} deleted so far"));
        })
        .await;
    progress("");
    let records = pluralize(swept, "expired record");
    outcome.with_context(|| format!("the store failed after deleting {records}"))?;

    let location = engine.store().location();
    let text = match store::persistent_kind(&config)? {
        Kind::Redis => format!("Nothing to sweep: {location} deletes expired records itself."),
        Kind::Sql | Kind::Memory => format!("Deleted {records} from {location}."),
    };
    output.report(json!({ "store": location, "swept": swept }), text)
}
