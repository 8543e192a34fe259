//! Reads a server's `INFO` and, where it is allowed, `CONFIG GET`, and decides whether the server can be a store.

use std::collections::HashMap;

use onceward::store::StoreError;
use redis::{Cmd, InfoDict, Value, cmd};

const ACCEPT: &str = "or add ?volatile=true to the URL to accept that an operation may then run twice";
/// A replica reports each second, and its primary goes on listing a silent one for a minute.
const MAX_LAG_SECONDS: u64 = 3;
/// The settings that bound one argument of a command.
const SIZE_LIMITS: [&str; 2] = ["proto-max-bulk-len", "client-query-buffer-limit"];

/// One server's `INFO` fields and settings.
pub(crate) struct Report {
    server: String,
    fields: InfoDict,
    settings: HashMap<String, String>,
}

/// A place in a primary's stream of writes.
#[derive(Clone)]
pub(crate) struct Position {
    stream: String,
    offset: u64,
}

impl Report {
    pub(crate) fn new(server: &str, info: Value) -> Result<Self, StoreError> {
        let fields = info.extract_error().and_then(|info| Ok(redis::from_redis_value(info)?));
        let fields =
            fields.map_err(|error| StoreError::setup(format!("Redis at {server} refused INFO: {error}")))?;
        Ok(Self { server: server.to_owned(), fields, settings: HashMap::new() })
    }

    /// The commands whose replies [`with_settings`](Self::with_settings) takes.
    pub(crate) fn commands() -> [Cmd; 2] {
        let syncing = ["appendfsync", "no-appendfsync-on-rewrite"];
        [cmd("INFO"), cmd("CONFIG").arg("GET").arg(&syncing).arg(&SIZE_LIMITS).take()]
    }

    pub(crate) fn with_settings(server: &str, [info, settings]: [Value; 2]) -> Result<Self, StoreError> {
        Ok(Self {
            settings: redis::from_redis_value(settings).unwrap_or_default(),
            ..Self::new(server, info)?
        })
    }

    pub(crate) fn text(&self, field: &str) -> String {
        self.fields.get(field).unwrap_or_default()
    }

    fn number(&self, field: &str) -> u64 {
        self.fields.get(field).unwrap_or_default()
    }

    fn setting(&self, name: &str) -> Option<&str> {
        self.settings.get(name).map(String::as_str)
    }

    pub(crate) fn is_cluster_node(&self) -> bool {
        self.number("cluster_enabled") == 1
    }

    /// The most bytes that it takes in one argument, if it tells.
    pub(crate) fn max_argument_bytes(&self) -> Option<usize> {
        SIZE_LIMITS.iter().filter_map(|name| self.setting(name)?.parse().ok()).min()
    }

    /// The `HOST:PORT` of each replica that is in step. One that a hosted server does not describe is taken to be.
    pub(crate) fn live_replicas(&self) -> Vec<String> {
        let live = |index| {
            let line = self.text(&format!("slave{index}"));
            let field = |name| line.split(',').find_map(|pair| pair.strip_prefix(name));
            let silence = field("lag=").and_then(|lag| lag.parse().ok()).unwrap_or(0);
            (field("state=").is_none_or(|state| state == "online") && silence <= MAX_LAG_SECONDS).then(|| {
                format!("{}:{}", field("ip=").unwrap_or_default(), field("port=").unwrap_or_default())
            })
        };
        (0..self.number("connected_slaves").min(u16::MAX.into())).filter_map(live).collect()
    }

    pub(crate) fn has_replicas(&self) -> bool {
        self.number("connected_slaves") > 0
    }

    /// Whether it has copied a primary since it started, or does not tell.
    pub(crate) fn may_have_been_replica(&self) -> bool {
        self.fields.get("total_net_repl_input_bytes") != Some(0_u64)
    }

    pub(crate) fn position(&self) -> Position {
        Position { stream: self.text("master_replid"), offset: self.number("master_repl_offset") }
    }

    /// Whether it had come as far as this when it was promoted.
    pub(crate) fn had_reached(&self, position: &Position) -> bool {
        self.text("master_replid2") == position.stream && self.number("second_repl_offset") > position.offset
    }

    /// The eviction policy, if the server may evict. One that hides its limit is taken to have one.
    pub(crate) fn eviction(&self) -> Option<String> {
        let policy = self.fields.get("maxmemory_policy").unwrap_or_else(|| "unknown".to_owned());
        (self.fields.get("maxmemory") != Some(0_u64) && policy != "noeviction").then_some(policy)
    }

    /// Why its own files may lack an acknowledged write after a crash, and the remedy. `assume_fsync` is the
    /// operator's statement, which counts only where the server does not tell.
    pub(crate) fn crash_risk(&self, assume_fsync: bool) -> Option<(String, &'static str)> {
        Some(match self.setting("appendfsync") {
            _ if self.number("aof_enabled") != 1 => (
                "appendonly no, so a restart loses records".to_owned(),
                "set appendonly yes and appendfsync always",
            ),
            Some("always") if self.setting("no-appendfsync-on-rewrite") == Some("yes") => (
                "no-appendfsync-on-rewrite yes, so a power loss can lose the last writes".to_owned(),
                "set no-appendfsync-on-rewrite no",
            ),
            Some("always") => return None,
            Some(policy) => (
                format!("appendfsync {policy}, so a crash can lose the last writes"),
                "set appendfsync always",
            ),
            None if assume_fsync => return None,
            None => (
                "an appendfsync setting that CONFIG GET does not show".to_owned(),
                "grant +config|get, add ?appendfsync=always to the URL if the server syncs every write",
            ),
        })
    }

    /// What every connection of a store asks of its server. A restart or a failover can change the answer.
    pub(crate) fn check_as_store(&self, volatile: bool) -> Result<(), StoreError> {
        let version = self.text("redis_version");
        if version.split('.').next().and_then(|major| major.parse::<u32>().ok()) < Some(7) {
            return Err(self.refusal(&format!("has version {version:?}; 7.0 or later is needed")));
        }
        if self.fields.contains_key(&"sentinel_masters") {
            return Err(self.refusal("is a sentinel: write redis+sentinel://HOST:PORT/SERVICE"));
        }
        if self.text("role") == "slave" {
            return Err(self.refusal("is a replica; a store needs the primary"));
        }
        match self.eviction() {
            Some(policy) if !volatile => Err(self.refusal(&format!(
                "may evict records (maxmemory-policy {policy}): set maxmemory-policy noeviction, {ACCEPT}"
            ))),
            _ => Ok(()),
        }
    }

    /// What is asked of a primary whose writes no replica confirms.
    pub(crate) fn check_without_replicas(&self, assume_fsync: bool) -> Result<(), StoreError> {
        self.crash_risk(assume_fsync).map_or(Ok(()), |(risk, remedy)| {
            Err(self.refusal(&format!("has no replica in step, and {risk}: {remedy}, {ACCEPT}")))
        })
    }

    pub(crate) fn refusal(&self, cause: &str) -> StoreError {
        StoreError::setup(format!("Redis at {} {cause}", self.server))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn report(info: &str) -> Report {
        Report::new("db:6379", Value::BulkString(info.into())).unwrap()
    }

    fn judge(info: &str) -> Result<(), StoreError> {
        report(info).check_as_store(false)
    }

    #[test]
    fn a_server_older_than_7_is_refused() {
        let refusal = judge("redis_version:6.2.14\r\nmaxmemory:0\r\n").unwrap_err().to_string();
        assert_eq!(refusal, "Redis at db:6379 has version \"6.2.14\"; 7.0 or later is needed");
        judge("redis_version:10.0.0\r\nmaxmemory:0\r\n").unwrap();
    }

    #[test]
    fn a_server_that_hides_its_memory_settings_is_taken_to_evict() {
        assert!(judge("redis_version:7.2.4\r\n").unwrap_err().to_string().contains("may evict"));
    }

    #[test]
    fn a_replica_is_live_unless_it_is_said_to_be_loading_or_silent() {
        let info = "connected_slaves:4\r\n\
                    slave0:ip=a,port=1,state=online,offset=9,lag=1\r\n\
                    slave1:ip=b,port=2,state=send_bulk,offset=0,lag=0\r\n\
                    slave2:ip=c,port=3,state=online,offset=9,lag=40\r\n";
        assert_eq!(report(info).live_replicas(), ["a:1", ":"]);
    }
}
