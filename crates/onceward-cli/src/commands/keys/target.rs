//! Finds the record that a key or id names. One key can have a record in each scope and operation.

use clap::Args;
use onceward::Engine;
use onceward::admin::{Filter, KeyInfo};
use onceward::store::RecordId;
use onceward_proxy::Config;

use super::view;
use crate::commands::store;
use crate::exit::Exit;
use crate::output::quoted;

const MAX_RECORDS: usize = 1000;

#[derive(Args)]
#[command(group = clap::ArgGroup::new("which").required(true).multiple(true).args(["key", "id"]))]
pub(super) struct Target {
    /// The key, bare or in quotes as in its header
    key: Option<String>,
    /// The record's id, as `keys show` prints it
    #[arg(long, value_parser = record_id)]
    id: Option<RecordId>,
    /// The caller or consumer group whose record is meant; '' for the record with no scope
    #[arg(long)]
    scope: Option<String>,
}

fn record_id(text: &str) -> Result<RecordId, &'static str> {
    let mut id = [0; 32];
    hex::decode_to_slice(text.trim(), &mut id)
        .map_err(|_| "an id is 64 hex digits, as `keys show` prints it")?;
    Ok(RecordId(id))
}

impl Target {
    pub(super) fn is_given(&self) -> bool {
        self.key.is_some() || self.id.is_some()
    }

    /// The only record that is meant.
    pub(super) async fn one(&self, engine: &Engine, config: &Config) -> anyhow::Result<KeyInfo> {
        match <[_; 1]>::try_from(self.all(engine, config).await?) {
            Ok([only]) => Ok(only),
            Err(several) => Err(Exit::Ambiguous.because(format!(
                "the key has {} records, and nothing was changed; choose one with --id or --scope\n\n{}",
                several.len(),
                several.iter().map(view::details).collect::<Vec<_>>().join("\n").trim_end()
            ))),
        }
    }

    /// All records that fit, oldest first. There is at least one.
    pub(super) async fn all(&self, engine: &Engine, config: &Config) -> anyhow::Result<Vec<KeyInfo>> {
        let (admin, spellings) = (engine.admin(), self.spellings());
        let in_scope = |info: &KeyInfo| {
            self.scope.as_ref().is_none_or(|scope| admin.is_in_scope(info, scope.as_bytes()))
        };
        let mut records = Vec::new();
        if let Some(id) = self.id {
            let has_key = |info: &KeyInfo| spellings.is_empty() || spellings.contains(&info.key);
            records.extend(admin.get(id).await?.filter(has_key).filter(in_scope));
        }
        for key in spellings.iter().filter(|_| self.id.is_none()) {
            let (filter, mut cursor) = (Filter { key: Some(key.clone()), ..Filter::default() }, None);
            loop {
                let page = admin.list(&filter, cursor, MAX_RECORDS).await?;
                records.extend(page.keys.into_iter().filter(in_scope));
                if records.len() > MAX_RECORDS {
                    let problem = format!("the key has over {MAX_RECORDS} records; choose one with --scope");
                    return Err(Exit::Ambiguous.because(problem));
                }
                cursor = page.next;
                if cursor.is_none() {
                    break;
                }
            }
        }
        records.sort_by_key(|info| (info.claimed_at, info.id));
        records.dedup_by_key(|info| info.id);
        if records.is_empty() {
            return Err(Exit::NotFound.because(format!(
                "there is no record of {self} {}; it may have expired or been released",
                store::place(engine, config)
            )));
        }
        Ok(records)
    }

    /// A key from a body or a function may itself have quotes, so both readings count.
    fn spellings(&self) -> Vec<String> {
        let unquoted = self.key.as_ref().and_then(|key| serde_json::from_str(key).ok());
        self.key.clone().into_iter().chain(unquoted).collect()
    }
}

impl std::fmt::Display for Target {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let parts = [
            self.key.as_ref().map(|key| format!("the key {}", quoted(key))),
            self.id.map(|id| format!("the id {id}")),
            self.scope.as_ref().map(|scope| format!("the scope {scope:?}")),
        ];
        f.write_str(&parts.into_iter().flatten().collect::<Vec<_>>().join(" with "))
    }
}
