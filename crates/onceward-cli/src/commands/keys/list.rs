//! `onceward keys list`.

use clap::builder::{PossibleValuesParser, TypedValueParser};
use clap::{Args, value_parser};
use onceward::admin::KeyState;
use serde_json::json;

use super::selection::Selection;
use super::view;
use crate::commands::common::Common;
use crate::commands::store;
use crate::output::{Table, print_stderr};

const STATES: [KeyState; 5] =
    [KeyState::Running, KeyState::Unknown, KeyState::Done, KeyState::Failed, KeyState::Released];
const ALL_PAGES_LIMIT: usize = 1000;

#[derive(Args)]
pub(crate) struct List {
    /// Only keys in this state
    #[arg(long, value_parser = states(), ignore_case = true)]
    state: Option<KeyState>,
    #[command(flatten)]
    selection: Selection,
    /// About how many keys a page has
    #[arg(long, default_value_t = 100, value_name = "COUNT", value_parser = value_parser!(u32).range(1..=100_000))]
    limit: u32,
    /// Go on where the page before ended
    #[arg(long, value_parser = cursor)]
    cursor: Option<Cursor>,
    /// List all pages
    #[arg(long, conflicts_with = "limit")]
    all: bool,
    #[command(flatten)]
    common: Common,
}

#[derive(Clone)]
struct Cursor(Vec<u8>);

fn cursor(text: &str) -> Result<Cursor, &'static str> {
    hex::decode(text.trim()).map(Cursor).map_err(|_| "give the cursor that the page before ended with")
}

fn states() -> impl TypedValueParser<Value = KeyState> {
    PossibleValuesParser::new(STATES.map(KeyState::name)).try_map(|name| {
        STATES.into_iter().find(|state| name.eq_ignore_ascii_case(state.name())).ok_or("no such state")
    })
}

impl List {
    /// Prints each page as it comes, so that a store of any size fits in memory.
    pub(super) async fn run(self) -> anyhow::Result<()> {
        let (engine, config, mut output) = self.common.open().await?;
        let limit = if self.all { ALL_PAGES_LIMIT } else { self.limit as usize };
        let more = if self.cursor.is_some() { "more " } else { "" };
        let (mut cursor, mut table, mut is_empty) =
            (self.cursor.map(|cursor| cursor.0), Table::default(), true);
        let mut opening = format!(r#"{{"namespace":{},"keys":["#, json!(config.namespace()));
        loop {
            let page = self.selection.page(&engine, self.state, cursor, limit).await?;
            if output.is_json {
                let keys = page.keys.iter().map(serde_json::to_string).collect::<Result<Vec<_>, _>>()?;
                let comma = if is_empty || keys.is_empty() { "" } else { "," };
                output.print(format_args!("{}{comma}{}", std::mem::take(&mut opening), keys.join(",")))?;
            } else if !page.keys.is_empty() {
                let heading = is_empty.then(view::heading);
                output.print(table.render(heading.into_iter().chain(page.keys.iter().map(view::row))))?;
            }
            (cursor, is_empty) = (page.next, is_empty && page.keys.is_empty());
            if cursor.is_none() || !self.all || output.is_closed() {
                break;
            }
        }
        match cursor.map(hex::encode) {
            next if output.is_json => output.print(format_args!("],\"next\":{}}}\n", json!(next)))?,
            Some(next) if !output.is_closed() => {
                print_stderr(format_args!(
                    "There may be more: add --cursor {next} for the next page, or --all.\n"
                ));
            }
            None if is_empty => {
                let state = self.state.map_or(String::new(), |state| format!("{} ", state.name()));
                let matching = if self.selection.is_given() { " that match" } else { "" };
                output.print(format_args!(
                    "No {more}{state}keys{matching} {}.\n",
                    store::place(&engine, &config)
                ))?;
            }
            _ => {}
        }
        Ok(())
    }
}
