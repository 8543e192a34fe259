//! `onceward keys release`, of one key or in bulk.

use std::io::{BufRead, Read};

use anyhow::anyhow;
use clap::Args;
use futures_util::future::join_all;
use onceward::Engine;
use onceward::admin::{AdminError, KeyInfo, KeyState};
use serde_json::json;

use super::selection::Selection;
use super::target::Target;
use super::view;
use crate::commands::common::Common;
use crate::commands::store;
use crate::exit::{Exit, change_failed};
use crate::output::{Output, pluralize, print_stderr};

const MAX_BULK_KEYS: usize = 100_000;
/// Releases are sent concurrently, so that they share the store's batches.
const CONCURRENCY: usize = 100;
const SELECTORS: [&str; 5] = ["route", "method", "operation", "since", "until"];

#[derive(Args)]
#[command(
    mut_group("which", |group| group.args(SELECTORS)),
    mut_group("Target", |group| group.conflicts_with("Selection"))
)]
pub(crate) struct Release {
    #[command(flatten)]
    target: Target,
    #[command(flatten, next_help_heading = "In bulk")]
    selection: Selection,
    /// Do not ask before a release in bulk
    #[arg(long, short)]
    yes: bool,
    #[command(flatten)]
    common: Common,
}

impl Release {
    pub(super) async fn run(self) -> anyhow::Result<()> {
        let (engine, config, mut output) = self.common.open().await?;
        if self.target.is_given() {
            let info = self.target.one(&engine, &config).await?;
            engine.admin().release(&info).await.map_err(change_failed)?;
            let text = format!("Released {}: a retry runs.", view::name(&info));
            return output.report(json!({ "released": [info], "left": [] }), text);
        }

        let found = self.selection.page(&engine, Some(KeyState::Unknown), None, MAX_BULK_KEYS + 1).await?;
        // An unreadable record has no known claim time, so a time range can't select it.
        let shown = Vec::from_iter(found.keys.into_iter().filter(|info| info.unreadable.is_none()));
        if found.next.is_some() || shown.len() > MAX_BULK_KEYS {
            let problem =
                format!("over {MAX_BULK_KEYS} keys match; take a shorter time with --since and --until");
            return Err(Exit::Refused.because(problem));
        }
        if shown.is_empty() {
            let place = store::place(&engine, &config);
            return Err(Exit::NotFound.because(format!("no unknown key matches {place}")));
        }
        let preview = view::table(&shown);
        if output.is_json {
            print_stderr(preview)
        } else {
            output.print(preview)?
        }
        if !self.yes && !confirm(shown.len())? {
            return Err(Exit::Refused.because("nothing was released; answer yes, or give --yes"));
        }
        release_all(&engine, &shown, &mut output).await
    }
}

fn confirm(count: usize) -> std::io::Result<bool> {
    print_stderr(format_args!(
        "Release {}? Each retry then runs, and repeats an effect that did happen. [y/N] ",
        pluralize(count, "key")
    ));
    let mut line = Vec::new();
    std::io::stdin().lock().take(64).read_until(b'\n', &mut line)?;
    if !line.ends_with(b"\n") {
        print_stderr("\n");
    }
    Ok(matches!(line.to_ascii_lowercase().trim_ascii(), b"y" | b"yes"))
}

/// Each release is conditional on the record that was shown, so one that has changed since is left alone.
async fn release_all(engine: &Engine, shown: &[KeyInfo], output: &mut Output) -> anyhow::Result<()> {
    let (mut released, mut left, mut failure) = (Vec::new(), Vec::new(), None);
    for chunk in shown.chunks(CONCURRENCY) {
        if failure.is_some() {
            left.extend_from_slice(chunk);
            continue;
        }
        let outcomes = join_all(chunk.iter().map(|info| engine.admin().release(info))).await;
        for (info, outcome) in chunk.iter().zip(outcomes) {
            if outcome.is_ok() { &mut released } else { &mut left }.push(info.clone());
            if let Err(AdminError::Store(cause)) = outcome {
                failure = Some(cause);
            }
        }
    }
    let mut text = format!("Released {}.", pluralize(released.len(), "key"));
    if !left.is_empty() {
        text += &format!(" Left over:\n{}", view::table(&left));
    }
    output.report(json!({ "released": released, "left": left }), text)?;
    let left_over = pluralize(left.len(), "key");
    match failure {
        Some(cause) => Err(anyhow!("the store failed, and {left_over} may still be unknown: {cause}")),
        None if left.is_empty() => Ok(()),
        None => Err(Exit::Refused.because(format!("{left_over} changed after being shown; look again"))),
    }
}
