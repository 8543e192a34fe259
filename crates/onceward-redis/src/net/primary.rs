//! Decides how many replicas of a primary must confirm a write before it counts.
//!
//! Any replica may become the next primary, so all must confirm. Counting the connected ones is not enough: the
//! replica that is promoted disconnects first, while its old primary still takes writes.

use std::collections::{BTreeSet, HashMap};
use std::sync::atomic::AtomicI64;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use onceward::store::StoreError;
use parking_lot::Mutex;
use redis::{Cmd, Value, cmd};

use super::node::{Channel, Connection, Node};
use crate::error::{USE_CLUSTER_URL, unexpected};
use crate::key::REPLICA_COUNT;
use crate::options::RedisOptions;
use crate::report::{Position, Report};

/// How often a batch also asks whether a replica has joined.
const RECOUNT_INTERVAL: Duration = Duration::from_millis(250);

/// A primary's replicas, including those that are disconnected. Each is named as `HOST:PORT`.
#[derive(Clone, PartialEq)]
pub(super) enum ReplicaSet {
    /// The sentinels or the cluster list them, and say which are down.
    Listed { promotable: BTreeSet<String>, down: BTreeSet<String> },
    /// Nothing lists them, so the highest number seen is kept in a key.
    Counted,
    /// They are not known yet, since a redirection has led to this node.
    Unknown,
}

/// What this process has seen that shows a later primary to lack records. Servers are named as `HOST:PORT`.
#[derive(Default)]
pub(super) struct History {
    /// How far the primary had come when it last went on without this replica.
    missed: Mutex<HashMap<String, Position>>,
    /// The `run_id` of each primary that did not sync every write.
    unsynced_runs: Mutex<HashMap<String, String>>,
}

/// A primary in one layout. Any failure ends the layout, so all of this is then read again.
pub(crate) struct Primary {
    pub(crate) node: Arc<Node>,
    pub(super) replica_set: ReplicaSet,
    history: Arc<History>,
    /// How many replicas confirm a write. It is fixed before the first write.
    needed: OnceLock<usize>,
    counted_at: Mutex<Option<Instant>>,
    /// All that was written before this time, by the server's clock, is on every replica.
    pub(super) confirmed_before: Arc<AtomicI64>,
}

/// A primary's current settings and replicas.
pub(crate) struct Status {
    pub(crate) report: Report,
    /// How many replicas must confirm a write.
    pub(crate) needed: usize,
    /// The count in the key, if there is one.
    counted: Option<usize>,
}

impl Primary {
    pub(super) fn new(node: Arc<Node>, replica_set: ReplicaSet, history: &Arc<History>) -> Arc<Self> {
        Arc::new(Self {
            node,
            replica_set,
            history: Arc::clone(history),
            needed: OnceLock::new(),
            counted_at: Mutex::new(None),
            confirmed_before: Arc::default(),
        })
    }

    /// Asks the server, and refuses one that is not set up to keep what it is given. It writes nothing.
    pub(crate) async fn status(&self, options: &RedisOptions) -> Result<Status, StoreError> {
        self.status_on(&mut self.node.connect(Channel::Normal).await?, options).await
    }

    async fn status_on(&self, to: &mut Connection<'_>, options: &RedisOptions) -> Result<Status, StoreError> {
        let report = Report::with_settings(self.node.name(), to.ask(Report::commands()).await?)?;
        report.check_as_store(options.volatile)?;
        if options.volatile {
            return Ok(Status { report, needed: 0, counted: None });
        }
        self.check_history(&report)?;
        self.check_restart(&report, options)?;

        let counted =
            if self.replica_set == ReplicaSet::Counted { read_count(to, &report).await? } else { None };
        let live = report.live_replicas();
        let min_needed = match &self.replica_set {
            // `WAIT` can't tell replicas apart, so one that was down and is back must not be counted for another.
            ReplicaSet::Listed { promotable, down } => {
                promotable.len() + live.iter().filter(|name| down.contains(*name)).count()
            }
            _ => counted.unwrap_or_else(|| report.has_replicas().into()),
        };
        let needed = min_needed.max(live.len());
        if needed == 0 {
            report.check_without_replicas(options.assume_fsync)?;
        }
        self.note_absences(&report, &live);
        Ok(Status { report, needed, counted })
    }

    /// Fails if too few replicas are there to confirm a write.
    pub(crate) fn check_replicas(&self, status: &Status) -> Result<(), StoreError> {
        match status.report.live_replicas().len() {
            live if live < status.needed => Err(StoreError::not_applied(self.shortfall(live, status.needed))),
            _ => Ok(()),
        }
    }

    /// Whether batches wait for another number of replicas than they now should.
    pub(super) fn is_outdated_by(&self, status: &Status) -> bool {
        self.needed.get().is_some_and(|needed| *needed != status.needed)
    }

    /// Says how many replicas must confirm a batch. After an error no record was written.
    pub(super) async fn prepare(
        &self,
        to: &mut Connection<'_>,
        options: &RedisOptions,
    ) -> Result<usize, StoreError> {
        if let Some(needed) = self.needed.get() {
            return Ok(*needed);
        }
        let status = self.status_on(to, options).await?;
        self.check_replicas(&status)?;
        if self.replica_set == ReplicaSet::Counted && status.counted != Some(status.needed) {
            // A full server must still take completions, and only a script may write there.
            let script = "#!lua flags=allow-oom\nreturn redis.call('SET', KEYS[1], ARGV[1])";
            match to
                .ask([cmd("EVAL").arg(script).arg(1).arg(REPLICA_COUNT).arg(status.needed).take()])
                .await?
            {
                [Value::Okay] => {}
                [other] => return Err(unexpected(&other)),
            }
        }
        Ok(status.needed.max(*self.needed.get_or_init(|| status.needed)))
    }

    /// The last command of a batch. A usual batch gives up before the engine does, so its connection stays usable.
    pub(super) fn wait(needed: usize, channel: Channel) -> Cmd {
        let millis = if matches!(channel, Channel::Bulk) { 20_000 } else { 2000 };
        cmd("WAIT").arg(needed).arg(millis).take()
    }

    pub(super) fn check_wait(&self, reply: &Value, needed: usize) -> Result<(), StoreError> {
        let Value::Int(confirmed) = *reply else { return Err(unexpected(reply)) };
        match usize::try_from(confirmed).unwrap_or(0) {
            confirmed if confirmed < needed => Err(StoreError::uncertain(self.shortfall(confirmed, needed))),
            _ => Ok(()),
        }
    }

    /// The command that counts the replicas again, if that is due.
    pub(super) fn recount(&self) -> Option<Cmd> {
        let is_due = self.counted_at.lock().is_none_or(|then| then.elapsed() >= RECOUNT_INTERVAL);
        is_due.then(|| cmd("INFO").arg("replication").take())
    }

    pub(super) fn check_recount(&self, reply: Value, needed: usize) -> Result<(), StoreError> {
        let report = Report::new(self.node.name(), reply)?;
        let live = report.live_replicas();
        if live.len() > needed {
            return Err(StoreError::uncertain(format!(
                "Redis at {} has a new replica, which was not asked to confirm the last writes",
                self.node.name()
            )));
        }
        self.note_absences(&report, &live);
        *self.counted_at.lock() = Some(Instant::now());
        Ok(())
    }

    fn note_absences(&self, report: &Report, live: &[String]) {
        let ReplicaSet::Listed { promotable, down } = &self.replica_set else { return };
        // The primary may know a replica by another name than the sentinels do, so the numbers count too.
        let is_everyone_there = live.len() >= promotable.len() + down.len();
        let mut missed = self.history.missed.lock();
        missed.retain(|name, _| {
            !is_everyone_there && !live.contains(name) && (promotable.contains(name) || down.contains(name))
        });
        for name in down.iter().filter(|name| !is_everyone_there && !live.contains(name)) {
            missed.insert(name.clone(), report.position());
        }
    }

    /// Sentinels promote a replica that has just come back, however much it has missed.
    fn check_history(&self, report: &Report) -> Result<(), StoreError> {
        match self.history.missed.lock().get(self.node.name()) {
            Some(position) if !report.had_reached(position) => Err(report.refusal(
                "was promoted although it was away while the last primary took writes, so it lacks records: make \
                 that server the primary again before it copies this one, or restart this process to accept that \
                 their operations may run twice",
            )),
            _ => Ok(()),
        }
    }

    /// A primary that comes back from its own files hands what they lack on to its replicas.
    fn check_restart(&self, report: &Report, options: &RedisOptions) -> Result<(), StoreError> {
        let (name, run) = (self.node.name(), report.text("run_id"));
        let mut runs = self.history.unsynced_runs.lock();
        if runs.get(name).is_some_and(|earlier| *earlier != run) && !report.may_have_been_replica() {
            return Err(report.refusal(
                "has restarted from files that did not get every write, so it may lack records: promote a replica \
                 that has not copied it yet, or restart this process to accept that their operations may run twice",
            ));
        }
        match report.crash_risk(options.assume_fsync) {
            Some(_) => runs.insert(name.to_owned(), run),
            None => runs.remove(name),
        };
        Ok(())
    }

    fn shortfall(&self, there: usize, needed: usize) -> String {
        let remedy = match &self.replica_set {
            ReplicaSet::Counted => format!(
                "bring the others back, or, once none of them can be promoted, run SET {REPLICA_COUNT} {there} in \
                 the store's database"
            ),
            _ => "writes go on when the others are back, or are agreed to be down, or a failover has ended"
                .into(),
        };
        format!(
            "only {there} of {needed} replicas confirm the writes of Redis at {}, so a failover could lose them: \
             {remedy}",
            self.node.name()
        )
    }
}

async fn read_count(to: &mut Connection<'_>, report: &Report) -> Result<Option<usize>, StoreError> {
    match to.ask([cmd("GET").arg(REPLICA_COUNT).take()]).await? {
        [Value::ServerError(error)] if error.code() == "MOVED" => Err(report.refusal(USE_CLUSTER_URL)),
        [Value::ServerError(error)] if error.code() == "NOPERM" => {
            Err(report.refusal("denies this user what a store needs: grant ~onceward:* +get"))
        }
        [refusal @ Value::ServerError(_)] => Err(unexpected(&refusal)),
        [count] => {
            redis::from_redis_value::<Option<u16>>(count).map(|count| count.map(usize::from)).map_err(|_| {
                report.refusal(&format!("has no number in {REPLICA_COUNT}: set it to the number of replicas"))
            })
        }
    }
}
