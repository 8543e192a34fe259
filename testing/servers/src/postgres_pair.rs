//! PostgreSQL with a synchronous standby.

use std::sync::atomic::{AtomicUsize, Ordering};

use crate::{Postgres, wait_until};

/// A primary whose commits wait for its standby. While the standby is killed, no commit returns.
#[derive(Debug)]
pub struct PostgresPair {
    nodes: [Postgres; 2],
    primary: AtomicUsize,
    url: String,
}

impl PostgresPair {
    /// Starts both with one empty database, and waits until the standby is synchronous.
    pub fn start() -> Self {
        let primary = Postgres::start();
        let (url, standby) = (primary.new_database(), primary.start_standby());
        let first = format!("@127.0.0.1:{}", primary.port());
        let url = url.replace(&first, &format!("{first},127.0.0.1:{}", standby.port()));
        let pair = Self {
            nodes: [primary, standby],
            primary: AtomicUsize::new(0),
            url: format!("{url}?target_session_attrs=read-write"),
        };
        pair.make_synchronous();
        pair
    }

    /// The database's URL, with both hosts and `target_session_attrs=read-write`. `psql` takes it too.
    pub fn url(&self) -> String {
        self.url.clone()
    }

    /// The node that takes writes.
    pub fn primary(&self) -> &Postgres {
        &self.nodes[self.primary.load(Ordering::SeqCst)]
    }

    /// The other node. After [`promote`](Self::promote) it is the old primary, which must not be restarted.
    pub fn standby(&self) -> &Postgres {
        &self.nodes[1 - self.primary.load(Ordering::SeqCst)]
    }

    /// Kills the primary and promotes the standby, which must be running. It then commits alone until
    /// [`rejoin`](Self::rejoin).
    pub fn promote(&self) {
        self.primary().kill();
        assert_eq!(self.standby().admin("SELECT pg_promote(true, 120)"), "t", "the standby is not promoted");
        self.primary.fetch_xor(1, Ordering::SeqCst);
        self.primary().set("synchronous_standby_names", "");
    }

    /// Makes the old primary anew as the synchronous standby, so that it can be promoted in turn.
    pub fn rejoin(&self) {
        self.standby().follow(self.primary());
        self.make_synchronous();
    }

    fn make_synchronous(&self) {
        let primary = self.primary();
        primary.set("synchronous_standby_names", "*");
        let holds = |condition: &str| {
            primary.admin(&format!("SELECT count(*) FROM pg_stat_replication WHERE {condition}")) == "1"
        };
        wait_until("the standby is synchronous", || holds("sync_state = 'sync'"));
        // What was committed before that did not wait for it.
        let end = primary.admin("SELECT pg_current_wal_flush_lsn()");
        wait_until("the standby has caught up", || holds(&format!("flush_lsn >= '{end}'")));
    }
}
