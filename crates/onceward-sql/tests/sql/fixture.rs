//! One face for the three stores, and short ways to write operations.

use std::time::Duration;

use onceward::store::{
    Action, BoxFuture, Database, Op, Owner, RecordId, Reply, Rivals, StoreError, Transaction, Write,
};
use onceward_servers as servers;
use onceward_sql::{Dialect, Isolation, MysqlStore, PostgresStore, SqlDatabase, SqlTransaction, SqliteStore};
use sqlx::{AssertSqlSafe, Executor, Pool, Row};

pub(crate) const HOUR: Duration = Duration::from_secs(3600);
pub(crate) const PATIENT: Rivals = Rivals::Await(Duration::from_secs(60));
pub(crate) const LEVELS: [Isolation; 3] =
    [Isolation::ReadCommitted, Isolation::RepeatableRead, Isolation::Serializable];

pub(crate) type Connection<S> = <<S as Dialect>::Db as sqlx::Database>::Connection;

pub(crate) trait Subject: Dialect + std::fmt::Debug {
    /// The URL of an empty database.
    fn new_url(folder: &tempfile::TempDir) -> String;
    fn open(url: &str) -> BoxFuture<'_, Result<Self, StoreError>>;
    fn from_pool(pool: &Pool<Self::Db>) -> BoxFuture<'_, Result<Self, StoreError>>;
    fn database(&self, pool: Pool<Self::Db>) -> SqlDatabase<Self>;
    fn pool(&self) -> Pool<Self::Db>;
    fn join<'t>(&self, transaction: &'t mut sqlx::Transaction<'_, Self::Db>) -> SqlTransaction<'t, Self>;
    /// Runs a script, and gives the number in its first row, or 0.
    fn sql(connection: &mut Connection<Self>, script: String) -> BoxFuture<'_, sqlx::Result<i64>>;
}

macro_rules! subject {
    ($store:ident, $new_url:expr) => {
        impl Subject for $store {
            fn new_url(folder: &tempfile::TempDir) -> String {
                $new_url(folder)
            }
            fn open(url: &str) -> BoxFuture<'_, Result<Self, StoreError>> {
                Box::pin($store::open(url))
            }
            fn from_pool(pool: &Pool<Self::Db>) -> BoxFuture<'_, Result<Self, StoreError>> {
                Box::pin($store::from_pool(pool))
            }
            fn database(&self, pool: Pool<Self::Db>) -> SqlDatabase<Self> {
                $store::database(self, pool)
            }
            fn pool(&self) -> Pool<Self::Db> {
                $store::pool(self)
            }
            fn join<'t>(
                &self,
                transaction: &'t mut sqlx::Transaction<'_, Self::Db>,
            ) -> SqlTransaction<'t, Self> {
                $store::join(self, transaction)
            }
            fn sql(connection: &mut Connection<Self>, script: String) -> BoxFuture<'_, sqlx::Result<i64>> {
                Box::pin(async {
                    let rows = connection.fetch_all(AssertSqlSafe(script)).await?;
                    rows.first().map_or(Ok(0), |row| row.try_get(0))
                })
            }
        }
    };
}

subject!(SqliteStore, |folder: &tempfile::TempDir| format!("sqlite://{}/store.db", folder.path().display()));
subject!(PostgresStore, |_| servers::Postgres::shared().new_database());
subject!(MysqlStore, |_| servers::Mysql::shared().new_database());

/// A store on a new database, which also has a table `work` for the application's writes.
pub(crate) struct Fixture<S: Subject> {
    pub(crate) url: String,
    pub(crate) store: S,
    pub(crate) database: SqlDatabase<S>,
    _folder: tempfile::TempDir,
}

impl<S: Subject> Fixture<S> {
    pub(crate) async fn new() -> Self {
        let folder = tempfile::tempdir().unwrap();
        let url = S::new_url(&folder);
        let store = S::open(&url).await.unwrap();
        let fixture = Self { url, database: store.database(store.pool()), store, _folder: folder };
        fixture.sql("CREATE TABLE work (n BIGINT)").await;
        fixture
    }

    pub(crate) async fn sql(&self, script: &str) -> i64 {
        let mut connection = self.database.pool().acquire().await.unwrap();
        S::sql(&mut connection, script.into()).await.unwrap()
    }

    /// How often this piece of work is committed.
    pub(crate) async fn done(&self, n: usize) -> i64 {
        self.sql(&format!("SELECT count(*) FROM work WHERE n = {n}")).await
    }

    /// A transaction of the engine's that has made this claim.
    pub(crate) async fn holding(&self, claim: &Op) -> SqlTransaction<'static, S, false> {
        let mut unit = self.database.begin().await.unwrap();
        assert_eq!(try_one(&mut unit, claim, Rivals::Report).await.unwrap(), Reply::Applied);
        unit
    }

    pub(crate) async fn leased(&self, op: &Op) -> Reply {
        self.store.apply(std::slice::from_ref(op)).await.unwrap().remove(0)
    }

    pub(crate) async fn read(&self, op: &Op) -> Reply {
        self.leased(&Op { id: op.id, action: Action::Read }).await
    }
}

pub(crate) async fn work<S: Subject>(connection: &mut Connection<S>, n: usize) {
    S::sql(connection, format!("INSERT INTO work VALUES ({n})")).await.unwrap();
}

pub(crate) async fn try_one(
    unit: &mut impl Transaction,
    op: &Op,
    rivals: Rivals,
) -> Result<Reply, StoreError> {
    Ok(unit.apply(std::slice::from_ref(op), rivals).await?.remove(0))
}

pub(crate) fn new_id() -> RecordId {
    RecordId([Owner::random().0, Owner::random().0].as_flattened().try_into().unwrap())
}

pub(crate) fn running() -> Write {
    Write { owner: Owner::random(), head: "head".into(), result: None, lease: HOUR, keep: HOUR }
}

pub(crate) fn claim() -> Op {
    Op { id: new_id(), action: Action::Claim(running()) }
}

/// Another owner's claim of the same record.
pub(crate) fn duplicate(of: &Op) -> Op {
    Op { id: of.id, ..claim() }
}

/// A claim that carries its result, as the inbox makes them.
pub(crate) fn mark(id: RecordId) -> Op {
    Op {
        id,
        action: Action::Claim(Write { result: Some("done".into()), lease: Duration::ZERO, ..running() }),
    }
}

pub(crate) fn completion(claim: &Op) -> Op {
    let owner = claim.action.write().unwrap().owner;
    let write = Write { owner, result: Some("done".into()), lease: Duration::ZERO, ..running() };
    Op { id: claim.id, action: Action::Update(write) }
}

pub(crate) fn is_done(reply: &Reply) -> bool {
    matches!(reply, Reply::Found(record) if record.result.as_deref() == Some(b"done"))
}

/// Leaves an expired record with this id.
pub(crate) async fn expired<S: Subject>(fixture: &Fixture<S>, id: RecordId) {
    let write = Write { lease: Duration::ZERO, keep: Duration::from_millis(1), ..running() };
    let op = Op { id, action: Action::Claim(write) };
    assert_eq!(fixture.leased(&op).await, Reply::Applied);
    while fixture.read(&op).await != Reply::Absent {}
}
