//! What a server says of itself in `INFO`, which answers also where `CONFIG` is disabled.

use onceward::store::StoreError;
use redis::{InfoDict, Value};

const ACCEPT: &str = "or add ?volatile=true to the URL to accept that an operation may then run twice";

/// What every connection of a store asks of its server. A restart or a failover can change the answer.
#[derive(Clone, Copy)]
pub(crate) struct Demands {
    pub(crate) clustered: bool,
    pub(crate) volatile: bool,
}

/// One server's `INFO`.
pub(crate) struct Report {
    server: String,
    fields: InfoDict,
}

impl Report {
    pub(crate) fn new(server: &str, info: Value) -> Result<Self, StoreError> {
        let fields = info.extract_error().and_then(|info| Ok(redis::from_redis_value(info)?));
        let fields =
            fields.map_err(|error| StoreError::setup(format!("Redis at {server} refused INFO: {error}")))?;
        Ok(Self { server: server.to_owned(), fields })
    }

    pub(crate) fn text(&self, field: &str) -> String {
        self.fields.get(field).unwrap_or_default()
    }

    fn number(&self, field: &str) -> u64 {
        self.fields.get(field).unwrap_or_default()
    }

    pub(crate) fn appends(&self) -> bool {
        self.number("aof_enabled") == 1
    }

    pub(crate) fn replicas(&self) -> u64 {
        self.number("connected_slaves")
    }

    /// The eviction policy, if the server may evict. One that hides its limit is taken to have one.
    pub(crate) fn eviction(&self) -> Option<String> {
        let policy = self.fields.get("maxmemory_policy").unwrap_or_else(|| "unknown".to_owned());
        (self.fields.get("maxmemory") != Some(0_u64) && policy != "noeviction").then_some(policy)
    }

    pub(crate) fn meets(&self, demands: Demands) -> Result<(), StoreError> {
        let version = self.text("redis_version");
        if version.split('.').next().and_then(|major| major.parse::<u32>().ok()) < Some(7) {
            return Err(self.refusal(&format!("has version {version:?}; 7.0 or later is needed")));
        }
        if self.fields.contains_key(&"sentinel_masters") {
            return Err(self.refusal("is a sentinel: write redis+sentinel://HOST:PORT/SERVICE"));
        }
        if self.number("cluster_enabled") == 1 && !demands.clustered {
            return Err(self.refusal("is a node of a cluster: write redis+cluster://"));
        }
        if self.text("role") == "slave" {
            return Err(self.refusal("is a replica; a store needs the primary"));
        }
        match self.eviction() {
            Some(policy) if !demands.volatile => Err(self.refusal(&format!(
                "may evict records (maxmemory-policy {policy}): set maxmemory-policy noeviction, {ACCEPT}"
            ))),
            _ => Ok(()),
        }
    }

    /// Asked at start-up only: a primary that was just promoted has no replica yet, and must serve.
    pub(crate) fn outlives_a_crash(&self) -> Result<(), StoreError> {
        if self.appends() || self.replicas() > 0 {
            return Ok(());
        }
        Err(self.refusal(&format!(
            "has no append-only file and no replica, so it forgets records when it stops: set appendonly yes, {ACCEPT}"
        )))
    }

    fn refusal(&self, cause: &str) -> StoreError {
        StoreError::setup(format!("Redis at {} {cause}", self.server))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn judge(info: &str) -> Result<(), StoreError> {
        let report = Report::new("db:6379", Value::BulkString(info.into()))?;
        report.meets(Demands { clustered: false, volatile: false })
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
}
