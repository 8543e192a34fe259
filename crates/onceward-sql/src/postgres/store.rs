//! `PostgresStore`: opening it, and its implementation of `Store`.

use std::sync::Arc;

use onceward::store::{
    BoxFuture, Capacity, Durability, Op, Page, Reply, Scan, Store, StoreError, StoreErrorKind, Write,
};
use sqlx::postgres::{PgConnectOptions, PgPoolOptions};
use sqlx::{PgPool, SqlStr};

use super::call::{Answer, Function, MAX_ROUNDS, Mode, ROW_LOCK_TIMEOUT, Round, completion};
use super::durability::{self, Server};
use super::pool::{ConnectionPool, PooledConnection};
use super::settings::{Host, address};
use super::{housekeeping, schema};
use crate::common::batch::Batch;
use crate::common::server::{batch_failure, statement};
use crate::common::table::Table;
use crate::common::url::{Kind, SqlUrl, open_with_timeout};

/// Records in PostgreSQL 13 or later. Clones share their connections.
///
/// A batch is one round trip and one synchronous commit. The store keeps no state in its sessions, so it works behind
/// a pooler in transaction mode.
#[derive(Clone)]
pub struct PostgresStore {
    pub(super) shared: Arc<Shared>,
}

pub(super) struct Shared {
    pool: ConnectionPool,
    location: String,
    pub(super) unquoted_table: Table,
    pub(super) table: String,
    pub(super) function: Function,
    pub(super) completion: SqlStr,
    volatile: bool,
}

impl PostgresStore {
    /// Opens a `postgres://` or `postgresql://` URL with libpq's usual options, `table`, `schema` and `volatile`, and
    /// makes or upgrades the schema.
    ///
    /// Cancelling this or any other way to open a store is harmless: the schema is made whole or not at all.
    pub async fn open(url: &str) -> Result<Self, StoreError> {
        let target = SqlUrl::parse_as(url, Kind::Postgres)?;
        Self::start(Host::from_url(&target.url)?, target.table, target.volatile).await
    }

    /// Opens the database of this pool. The store makes connections of its own from the pool's connect options.
    pub async fn from_pool(pool: &PgPool) -> Result<Self, StoreError> {
        Self::connect((*pool.connect_options()).clone(), Table::default()).await
    }

    /// Opens this table with these options.
    pub async fn connect(options: PgConnectOptions, table: Table) -> Result<Self, StoreError> {
        Self::start(vec![Host::from_options(options)?], table, false).await
    }

    async fn start(hosts: Vec<Host>, table: Table, volatile: bool) -> Result<Self, StoreError> {
        let shared = Shared {
            location: location(hosts.iter().map(|host| &host.options), &table),
            pool: ConnectionPool::new(hosts),
            function: Function::new(&table),
            completion: statement(completion(&table)),
            table: table.quoted('"', ""),
            unquoted_table: table,
            volatile,
        };
        let store = Self { shared: Arc::new(shared) };
        open_with_timeout(&store.shared.location, async {
            let pooled = store.shared.pool.acquire().await?;
            let migrated = schema::migrate(pooled.session(), &store.shared.unquoted_table).await;
            pooled.finish(migrated)?;
            store.check_fitness().await
        })
        .await?;
        Ok(store)
    }

    /// Options for the application's own connections to the store's database. Of several hosts, they name the one that
    /// the store last reached.
    pub fn connect_options(&self) -> PgConnectOptions {
        self.shared.pool.host().options.clone()
    }

    /// A new pool with [`connect_options`](Self::connect_options). It connects on first use.
    pub fn pool(&self) -> PgPool {
        PgPoolOptions::new().connect_lazy_with(self.connect_options())
    }

    async fn rounds(
        &self,
        pooled: &mut PooledConnection<'_>,
        batch: &mut Batch<'_>,
    ) -> Result<(), StoreError> {
        // The database's default isolation level costs no round trip, so it is left only after a conflict.
        let mut conflicted = false;
        for number in 0..MAX_ROUNDS {
            if batch.is_answered() {
                break;
            }
            let round =
                Round::new(&self.shared.function, batch, Mode("leased", ROW_LOCK_TIMEOUT), number == 0);
            let session = pooled.session();
            if conflicted {
                session.run("BEGIN ISOLATION LEVEL READ COMMITTED").await?;
            }
            let outcome = round.send(session).await;
            if conflicted {
                session.run(if outcome.is_ok() { "COMMIT" } else { "ROLLBACK" }).await?;
            }
            match outcome {
                Err(error) if error.kind() == StoreErrorKind::Restart && number + 1 < MAX_ROUNDS => {
                    conflicted = true
                }
                outcome => {
                    let answers = outcome?;
                    answers.first().inspect(|answer| self.shared.pool.note_server(answer.server_start));
                    pooled.note_size(answers.iter().map(Answer::size).sum());
                    round.resolve(answers, batch)?;
                }
            }
        }
        Ok(())
    }
}

pub(super) fn location<'a>(hosts: impl IntoIterator<Item = &'a PgConnectOptions>, table: &Table) -> String {
    let hosts: Vec<_> = hosts.into_iter().collect();
    let addresses: Vec<_> = hosts.iter().copied().map(address).collect();
    let database = hosts.first().and_then(|options| options.get_database());
    format!("postgres://{}/{}{}", addresses.join(","), database.unwrap_or_default(), table.query())
}

impl Store for PostgresStore {
    fn apply<'a>(&'a self, ops: &'a [Op]) -> BoxFuture<'a, Result<Vec<Reply>, StoreError>> {
        Box::pin(async move {
            let (mut pooled, mut batch) = (self.shared.pool.acquire().await?, Batch::new(ops));
            pooled.note_size(ops.iter().filter_map(|op| op.action.write()).map(Write::size).sum());
            let outcome = self.rounds(&mut pooled, &mut batch).await;
            pooled.finish(outcome).map_err(|error| batch_failure(&batch, error))?;
            Ok(batch.finish())
        })
    }

    fn scan<'a>(&'a self, scan: &'a Scan) -> BoxFuture<'a, Result<Page, StoreError>> {
        Box::pin(housekeeping::scan(&self.shared.pool, &self.shared.table, scan))
    }

    fn sweep(&self, limit: usize) -> BoxFuture<'_, Result<usize, StoreError>> {
        Box::pin(housekeeping::sweep(&self.shared.pool, &self.shared.table, limit))
    }

    fn durability(&self) -> BoxFuture<'_, Result<Durability, StoreError>> {
        Box::pin(async { Ok(Server::read(&self.shared.pool, &self.shared.table).await?.durability()) })
    }

    fn check_fitness(&self) -> BoxFuture<'_, Result<(), StoreError>> {
        Box::pin(durability::check_fitness(&self.shared.pool, &self.shared.table, self.shared.volatile))
    }

    fn is_volatile(&self) -> bool {
        self.shared.volatile
    }

    fn generation(&self) -> u64 {
        self.shared.pool.generation()
    }

    fn location(&self) -> String {
        self.shared.location.clone()
    }

    fn capacity(&self) -> Capacity {
        // Each write in flight takes a slot in the server's lock table, which all instances share.
        Capacity { lanes: 2, batch: 256, ..Capacity::default() }
    }
}
