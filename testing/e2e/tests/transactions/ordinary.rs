//! Users' ordinary code: closures that borrow, on concrete types, where the future must be `Send`.

macro_rules! ordinary_code {
    ($(#[$ignore:meta])? $module:ident: $store:ty, $connection:ty) => {
        mod $module {
            use std::sync::Arc;

            use axum::extract::{Path, State};
            use axum::routing::post;
            use onceward::{Attempt, BoxError, Engine, Inbox, Operation, Policy, Released, idempotent};
            use onceward_sql::SqlDatabase;
            use sqlx::AssertSqlSafe;

            struct App {
                engine: Engine,
                store: $store,
                database: SqlDatabase<$store>,
                operation: Operation,
                inbox: Inbox,
            }

            async fn insert(db: &mut $connection, name: &str) -> Result<u64, Released<sqlx::Error>> {
                let statement = format!("INSERT INTO effects VALUES ({name})");
                Ok(sqlx::query(AssertSqlSafe(statement)).execute(db).await?.rows_affected())
            }

            impl App {
                #[idempotent(engine = self.engine, name = "owned", key = name, database = self.database)]
                async fn owned(&self, #[transaction] db: &mut $connection, name: &str) -> Result<u64, BoxError> {
                    Ok(insert(db, name).await?)
                }

                #[idempotent(engine = self.engine, name = "joined", key = name)]
                async fn joined(
                    &self,
                    #[transaction] db: &mut $connection,
                    name: &str,
                    #[attempt] attempt: Attempt,
                ) -> Result<u32, BoxError> {
                    insert(db, name).await?;
                    Ok(attempt.number())
                }

                #[idempotent(engine = self.engine, name = "stepped", key = name, resumable)]
                async fn stepped(&self, name: &str, #[attempt] attempt: Attempt) -> Result<u64, BoxError> {
                    let step = attempt.prepare_step("insert");
                    Ok(step.run_on(&self.database, async |db, _| insert(db, name).await).await?)
                }

                /// Leaves ten effects, however often it is called.
                async fn every_form(&self, name: &str) -> Result<(), BoxError> {
                    self.owned(name).await?;
                    self.stepped(name).await?;
                    let call = self.operation.call("on").arguments(name);
                    call.run_on(&self.database, async |db, _| insert(db, name).await).await?;

                    let mut transaction = self.database.pool().begin().await?;
                    self.joined(self.store.join(&mut transaction), name).await?;
                    let unit = self.store.join(&mut transaction);
                    let query = async |db: &mut $connection, _| {
                        sqlx::query("INSERT INTO effects VALUES (7)").execute(&mut *db).await?;
                        Ok::<_, BoxError>(name.len())
                    };
                    self.operation.call("in").run_in(unit, query).await?;
                    let unit = self.store.join(&mut transaction);
                    self.operation.call("in 2").run_in(unit, async |db, _| insert(db, name).await).await?;
                    let unit = self.store.join(&mut transaction);
                    assert!(self.inbox.process(unit, "1", async |db| insert(db, name).await).await.should_ack());
                    if self.inbox.mark_if_first_seen(self.store.join(&mut transaction), "2").await? {
                        insert(&mut transaction, name).await?;
                    }
                    let poll = [("3".to_owned(), name)];
                    let unit = self.store.join(&mut transaction);
                    for (_, name) in self.inbox.mark_batch(unit, &poll, |event| &event.0).await? {
                        insert(&mut transaction, name).await?;
                    }
                    let unit = self.store.join(&mut transaction);
                    let events = poll.iter().map(|event| event.1);
                    for name in self.inbox.mark_batch(unit, events, |event| event).await? {
                        insert(&mut transaction, name).await?;
                    }
                    Ok(transaction.commit().await?)
                }
            }

            async fn handler(State(app): State<Arc<App>>, Path(name): Path<String>) {
                app.every_form(&name).await.unwrap();
            }

            #[tokio::test]
            $(#[$ignore])?
            async fn every_form_works_in_a_handler_and_in_a_task() {
                let bench = crate::bench::Bench::<$store>::new(None).await;
                let app = Arc::new(App {
                    engine: bench.engine.clone(),
                    store: bench.store.clone(),
                    database: bench.database.clone(),
                    operation: bench.operation(),
                    inbox: bench.engine.inbox("billing", Policy::new()).unwrap(),
                });
                let router = axum::Router::new().route("/{name}", post(handler)).with_state(app.clone());
                let request = axum::http::Request::post("/7").body(String::new()).unwrap();
                assert!(tower::ServiceExt::oneshot(router, request).await.unwrap().status().is_success());
                assert_eq!(bench.effects().await, [7; 10]);
                tokio::spawn(async move { app.every_form("7").await.unwrap() }).await.unwrap();
                assert_eq!(bench.effects().await, [7; 10]);
            }
        }
    };
}

ordinary_code!(sqlite: onceward_sql::SqliteStore, sqlx::SqliteConnection);
ordinary_code!(#[ignore = "needs PostgreSQL"] postgres: onceward_sql::PostgresStore, sqlx::PgConnection);
ordinary_code!(#[ignore = "needs MySQL or MariaDB"] mysql: onceward_sql::MysqlStore, sqlx::MySqlConnection);
