//! A new database with an engine on it, and the moves that the rules share.

use std::future::poll_fn;
use std::os::unix::fs::PermissionsExt;
use std::pin::pin;
use std::sync::LazyLock;
use std::task::Poll;
use std::time::Duration;

use futures_util::future::LocalBoxFuture;
use onceward::policy::OnConflict;
use onceward::{Engine, Error, Operation, Policy, Refusal, SerdeFailure, Verdict};
use onceward_e2e::{Backend, Connection};
use onceward_servers::{Mysql, Postgres};
use onceward_sql::{Isolation, SqlDatabase};
use serde::{Deserialize, Serialize};
use sqlx::{AssertSqlSafe, Database, Transaction};
use tempfile::TempDir;
use tokio::sync::oneshot;
use tokio::task::JoinHandle;

/// It takes passwords as they are, since an unoptimized client spends most of each test on SCRAM.
static POSTGRES: LazyLock<Postgres> = LazyLock::new(|| {
    let rules = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&rules, "host all all 127.0.0.1/32 password").unwrap();
    std::fs::set_permissions(&rules, PermissionsExt::from_mode(0o644)).unwrap();
    Postgres::start_with(&["-c", &format!("hba_file={}", rules.path().display())])
});

pub(crate) struct Bench<S: Backend> {
    pub(crate) url: String,
    pub(crate) store: S,
    pub(crate) engine: Engine,
    /// Its pool has 5 connections.
    pub(crate) database: SqlDatabase<S>,
    isolation: Option<Isolation>,
    _folder: TempDir,
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Fault {
    Released,
    Kept,
    Committed,
    Unknown,
    Sql(String),
}

impl SerdeFailure for Fault {
    fn verdict(&self) -> Verdict {
        match self {
            Self::Released | Self::Sql(_) => Verdict::Release,
            Self::Kept => Verdict::Keep,
            Self::Committed => Verdict::Commit,
            Self::Unknown => Verdict::Unknown,
        }
    }
}

pub(crate) type Outcome<T = i64> = Result<T, Error<Fault>>;

pub(crate) fn check<S: Backend>(
    isolation: Option<Isolation>,
    rule: fn(Bench<S>) -> LocalBoxFuture<'static, ()>,
) {
    let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(2).enable_all().build().unwrap();
    runtime.block_on(async {
        let ruling = rule(Bench::new(isolation).await);
        tokio::time::timeout(Duration::from_secs(120), ruling).await.expect("the test hangs");
    });
}

impl<S: Backend> Bench<S> {
    pub(crate) async fn new(isolation: Option<Isolation>) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let url = match S::Db::NAME {
            "PostgreSQL" => POSTGRES.new_database(),
            "MySQL" => Mysql::shared().new_database(),
            _ => format!("sqlite://{}/test.db", folder.path().display()),
        };
        let store = S::open(&url).await.unwrap();
        let (engine, database) = (Engine::new(store.clone()), pooled(&store, isolation));
        let bench = Self { url, store, engine, database, isolation, _folder: folder };
        bench.query("CREATE TABLE effects (n BIGINT NOT NULL)").await;
        bench
    }

    /// The same database as another process would have it, through this URL.
    pub(crate) async fn neighbour_at(&self, url: &str) -> Self {
        let (store, isolation) = (S::open(url).await.unwrap(), self.isolation);
        let (engine, database) = (Engine::new(store.clone()), pooled(&store, isolation));
        Self { url: url.into(), store, engine, database, isolation, _folder: tempfile::tempdir().unwrap() }
    }

    pub(crate) async fn neighbour(&self) -> Self {
        self.neighbour_at(&self.url).await
    }

    pub(crate) fn has_one_writer(&self) -> bool {
        S::Db::NAME == "SQLite"
    }

    pub(crate) fn operation(&self) -> Operation {
        self.operation_with(Policy::new())
    }

    pub(crate) fn waiting_operation(&self) -> Operation {
        self.operation_with(Policy::new().on_conflict(OnConflict::Wait))
    }

    pub(crate) fn operation_with(&self, policy: Policy) -> Operation {
        self.engine.operation("test", policy).unwrap()
    }

    /// A transaction of the caller's, at the level under test.
    pub(crate) async fn begin(&self) -> Transaction<'static, S::Db> {
        let statement = match (S::Db::NAME, self.isolation) {
            ("MySQL", Some(level)) => format!("SET TRANSACTION ISOLATION LEVEL {level}; BEGIN"),
            (_, Some(level)) => format!("BEGIN ISOLATION LEVEL {level}"),
            (_, None) => "BEGIN".into(),
        };
        self.database.pool().begin_with(AssertSqlSafe(statement)).await.unwrap()
    }

    pub(crate) async fn query(&self, script: &str) -> Vec<i64> {
        S::query(&mut self.database.pool().acquire().await.unwrap(), script.into()).await.unwrap()
    }

    /// The committed effects.
    pub(crate) async fn effects(&self) -> Vec<i64> {
        self.query("SELECT n FROM effects ORDER BY n").await
    }

    /// Has effect `n` under `key`, in a transaction of the engine's.
    pub(crate) async fn run_on(&self, operation: &Operation, key: &str, n: i64) -> Outcome {
        operation.call(key).run_on(&self.database, async |db, _| effect::<S>(db, n).await).await
    }

    /// Has effect `n` under `key`, in this transaction.
    pub(crate) async fn run_in(
        &self,
        transaction: &mut Transaction<'_, S::Db>,
        key: &str,
        n: i64,
    ) -> Outcome {
        let (operation, unit) = (self.waiting_operation(), self.store.unit(transaction));
        operation.call(key).run_in(unit, async |db, _| effect::<S>(db, n).await).await
    }

    /// Runs `work` in a transaction and commits, from the start again if it is told to.
    pub(crate) async fn restarting<T, E: std::fmt::Debug>(
        &self,
        mut work: impl AsyncFnMut(&mut Transaction<'static, S::Db>) -> Result<T, Error<E>>,
    ) -> T {
        loop {
            let mut transaction = self.begin().await;
            match work(&mut transaction).await {
                Err(Error::NotRun(Refusal::Restart(_))) => transaction.rollback().await.unwrap(),
                outcome => {
                    let value = outcome.unwrap();
                    transaction.commit().await.unwrap();
                    return value;
                }
            }
        }
    }

    /// Starts a call that has had effect `n`, and stays uncommitted until it is ended.
    pub(crate) async fn hold(&self, key: &'static str, n: i64) -> Holder {
        let (operation, database) = (self.operation(), self.database.clone());
        let ((entered, has_entered), (end, ending)) = (oneshot::channel(), oneshot::channel());
        let call = tokio::spawn(async move {
            let call = operation.call(key).run_on(&database, async |db, _| {
                effect::<S>(db, n).await?;
                entered.send(()).unwrap();
                if ending.await.unwrap() { Ok(n) } else { Err(Fault::Released) }
            });
            call.await
        });
        has_entered.await.unwrap();
        Holder { end, call }
    }
}

fn pooled<S: Backend>(store: &S, isolation: Option<Isolation>) -> SqlDatabase<S> {
    isolation.into_iter().fold(store.with_pool(5), SqlDatabase::isolation)
}

pub(crate) struct Holder {
    end: oneshot::Sender<bool>,
    call: JoinHandle<Outcome>,
}

impl Holder {
    pub(crate) async fn end(self, commits: bool) {
        self.end.send(commits).unwrap();
        let outcome = self.call.await.unwrap();
        assert_eq!(outcome.is_ok(), commits, "{outcome:?}");
    }
}

pub(crate) async fn effect<S: Backend>(db: &mut Connection<S>, n: i64) -> Result<i64, Fault> {
    let inserted = S::query(db, format!("INSERT INTO effects VALUES ({n})")).await;
    inserted.map(|_| n).map_err(|error| Fault::Sql(error.to_string()))
}

pub(crate) fn is_in_progress<T, E>(outcome: &Result<T, Error<E>>) -> bool {
    matches!(outcome, Err(Error::NotRun(Refusal::InProgress)))
}

/// Gives `waiter` time to get as far as it can, which must not be its end, and then lets `release` free it.
pub(crate) async fn waits_for<T>(waiter: impl Future<Output = T>, release: impl Future) -> T {
    let mut waiter = pin!(waiter);
    assert!(tokio::time::timeout(Duration::from_millis(150), &mut waiter).await.is_err(), "it did not wait");
    tokio::join!(waiter, release).0
}

/// Cancels `work` when it has been pending this many times, unless it has ended by then.
pub(crate) async fn cancel_after<T>(mut pauses: i64, work: impl Future<Output = T>) -> Option<T> {
    let mut work = pin!(work);
    poll_fn(|context| match work.as_mut().poll(context) {
        Poll::Ready(output) => Poll::Ready(Some(output)),
        Poll::Pending => {
            pauses -= 1;
            if pauses > 0 { Poll::Pending } else { Poll::Ready(None) }
        }
    })
    .await
}

pub(crate) async fn until(mut condition: impl AsyncFnMut() -> bool) {
    while !condition().await {
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
}
