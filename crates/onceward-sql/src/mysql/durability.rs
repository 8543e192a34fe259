//! Reads the server's settings, and reports whether records survive a crash and a failover.

use std::collections::HashMap;

use onceward::store::{Durability, StoreError};
use sqlx::{Executor, MySqlConnection, Row};

use super::error::failure;

/// These need no privilege, and leave out what the server does not have.
const SETTINGS: &str = "SHOW GLOBAL VARIABLES WHERE Variable_name LIKE 'rpl_semi_sync%' OR Variable_name IN \
    ('version', 'innodb_flush_log_at_trx_commit', 'log_bin', 'sync_binlog', 'wsrep_on'); \
    SHOW GLOBAL STATUS WHERE Variable_name LIKE 'Rpl_semi_sync%' OR Variable_name IN ('Slaves_connected', 'wsrep_cluster_size')";

/// A semi-synchronous timeout of a week, in milliseconds, is as good as none. MySQL takes 49 days at most.
const ENDLESS_WAIT: u64 = 7 * 24 * 60 * 60 * 1000;

/// Variables and status values, under MySQL's newer names where there are two.
struct Settings(HashMap<String, String>);

pub(super) async fn ask(connection: &mut MySqlConnection) -> Result<Durability, StoreError> {
    let rows = connection.fetch_all(SETTINGS).await.map_err(failure)?;
    let pairs = rows.iter().map(|row| Ok((row.try_get_unchecked(0)?, row.try_get_unchecked(1)?)));
    let settings = Settings::new(pairs.collect::<sqlx::Result<Vec<_>>>().map_err(failure)?);
    let replicas = match settings.number("replicas_connected") {
        Some(count) => Some(count),
        None => match connection.fetch_all("SHOW REPLICAS").await {
            // It needs a privilege that applications seldom have.
            Err(sqlx::Error::Database(_)) => None,
            rows => Some(rows.map_err(failure)?.len() as u64),
        },
    };
    Ok(settings.durability(replicas))
}

impl Settings {
    fn new<'a>(pairs: impl IntoIterator<Item = (&'a str, &'a str)>) -> Self {
        let rename =
            |name: &str| name.to_ascii_lowercase().replace("master", "source").replace("slave", "replica");
        Self(pairs.into_iter().map(|(name, value)| (rename(name), value.to_owned())).collect())
    }

    fn text(&self, name: &str) -> &str {
        self.0.get(name).map_or("", String::as_str)
    }

    fn number(&self, name: &str) -> Option<u64> {
        self.text(name).parse().ok()
    }

    fn durability(&self, replicas: Option<u64>) -> Durability {
        let (flush, sync) = (self.text("innodb_flush_log_at_trx_commit"), self.text("sync_binlog"));
        let has_binlog = self.text("log_bin") == "ON";
        // Recovery rolls back what the binary log has lost.
        let survives_crash = matches!(flush, "1" | "3") && (!has_binlog || sync == "1");
        let binlog = if has_binlog { format!("sync_binlog={sync}") } else { "no binary log".into() };
        let mut detail = format!(
            "MySQL {} with innodb_flush_log_at_trx_commit={flush} and {binlog}",
            self.text("version")
        );
        if !survives_crash {
            detail += ", so a crash can lose the newest records";
        }
        if self.text("wsrep_on") == "ON" {
            detail += &format!(
                "; a Galera cluster of {} has each commit on all its nodes",
                self.text("wsrep_cluster_size")
            );
        }
        let replication = if has_binlog { self.replication(replicas) } else { Ok("") };
        match &replication {
            Ok("") => {}
            Ok(state) => detail += &format!("; {state}"),
            Err(risk) => detail += &format!("; a failover can lose the newest records, since {risk}"),
        }
        Durability { durable: survives_crash && replication.is_ok(), detail }
    }

    /// What is known of the replicas, or why a failover to one can lose records.
    fn replication(&self, replicas: Option<u64>) -> Result<&'static str, String> {
        let semi_sync = |name: &str| self.text(&format!("rpl_semi_sync_source_{name}"));
        if semi_sync("enabled") != "ON" {
            return match replicas {
                Some(0) => Ok("no replica is connected"),
                Some(count) => Err(format!("replication is asynchronous (replicas connected: {count})")),
                None => {
                    Ok("this role can't list replicas, and a failover to one can lose the newest records")
                }
            };
        }
        let timeout = self.number("rpl_semi_sync_source_timeout").unwrap_or(0);
        let faults = [
            (semi_sync("status") != "ON", "has fallen back to asynchronous".to_owned()),
            (
                timeout < ENDLESS_WAIT,
                format!("stops waiting after {timeout} ms (set its timeout to a week or more)"),
            ),
            (semi_sync("wait_no_replica") == "OFF", "does not wait while replicas are away".into()),
            (
                semi_sync("wait_point") != "AFTER_SYNC",
                "shows a commit before a replica has it (its wait point is AFTER_COMMIT, not AFTER_SYNC)"
                    .into(),
            ),
        ];
        let faults: Vec<_> = faults.into_iter().filter_map(|(holds, fault)| holds.then_some(fault)).collect();
        if faults.is_empty() {
            Ok("replication is semi-synchronous, so a failover to the most advanced replica loses nothing")
        } else {
            Err(format!("semi-synchronous replication {}", faults.join(", and ")))
        }
    }
}

#[cfg(test)]
mod tests {
    use super::Settings;

    #[test]
    fn each_way_to_lose_records_is_named() {
        let safe = [
            ("innodb_flush_log_at_trx_commit", "1"),
            ("log_bin", "ON"),
            ("sync_binlog", "1"),
            ("rpl_semi_sync_master_enabled", "ON"),
            ("Rpl_semi_sync_master_status", "ON"),
            ("rpl_semi_sync_master_timeout", "4294967295"),
            ("rpl_semi_sync_master_wait_point", "AFTER_SYNC"),
        ];
        for (change, replicas, durable, words) in [
            (("version", "8.4.2"), Some(1), true, "loses nothing"),
            (("sync_binlog", "0"), Some(1), false, "a crash can lose"),
            (("innodb_flush_log_at_trx_commit", "2"), Some(1), false, "a crash can lose"),
            (("rpl_semi_sync_source_enabled", "OFF"), Some(2), false, "asynchronous (replicas connected: 2)"),
            (("rpl_semi_sync_source_enabled", "OFF"), Some(0), true, "no replica"),
            (("rpl_semi_sync_source_enabled", "OFF"), None, true, "can't list replicas"),
            (("Rpl_semi_sync_source_status", "OFF"), Some(1), false, "fallen back"),
            (("rpl_semi_sync_source_timeout", "10000"), Some(1), false, "after 10000 ms"),
            (("rpl_semi_sync_master_wait_no_slave", "OFF"), Some(1), false, "while replicas are away"),
            (("rpl_semi_sync_master_wait_point", "AFTER_COMMIT"), Some(1), false, "AFTER_COMMIT"),
        ] {
            let found = Settings::new(safe.into_iter().chain([change])).durability(replicas);
            assert!(found.durable == durable && found.detail.contains(words), "{change:?}: {found:?}");
        }
    }
}
