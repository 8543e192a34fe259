//! A checkout in three steps that survives being killed at any point.
//!
//! ```sh
//! cargo run -p checkout -- ./shop order-7 --stop-at charged   # then kill it
//! cargo run -p checkout -- ./shop order-7
//! ```

mod outside;

use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use clap::{Parser, ValueEnum};
use onceward::policy::OnUnknown;
use onceward::{Attempt, BoxError, Engine, Error, Failure, Recovery, Step, Unsettled, Verdict, idempotent};
use onceward_sql::{SqlDatabase, SqliteStore};
use sqlx::SqliteConnection;

use crate::outside::{Mailer, Provider};

/// Reserves, charges and sends a receipt for an order, each once however often it is killed and run again.
#[derive(Parser)]
struct Arguments {
    /// Where the shop's database and the files of the outside services are kept.
    folder: PathBuf,
    /// The order's id.
    order: String,
    /// Its price.
    #[arg(long, default_value_t = 1990)]
    cents: u32,
    /// Waits at this point to be killed.
    #[arg(long)]
    stop_at: Option<Point>,
}

/// In each step, before its effect and before its record; and after each.
#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
enum Point {
    Reserving,
    Reserved,
    AfterReservation,
    Charging,
    Charged,
    AfterCharge,
    Mailing,
    Mailed,
    AfterReceipt,
}

struct Shop {
    engine: Engine,
    database: SqlDatabase<SqliteStore>,
    provider: Provider,
    mailer: Mailer,
    stop_at: Option<Point>,
}

impl Shop {
    /// The short lease lets the next run take over soon after a kill.
    #[idempotent(engine = self.engine, name = "checkout", key = order, resumable, lease = "2s", on_conflict = "wait")]
    async fn checkout(
        &self,
        order: &str,
        cents: u32,
        #[attempt] attempt: Attempt,
    ) -> Result<String, Error<Problem>> {
        // The reservation commits together with its record, so its outcome is never unknown.
        let step = attempt.prepare_step("reserve");
        let reservation = step.run_on(&self.database, async |db, _| self.reserve(db, order).await).await?;
        self.pass(Point::AfterReservation).await;

        // The provider honours the step's key, so asking again is harmless.
        let step = attempt.prepare_step("charge").on_unknown(OnUnknown::Rerun);
        let charge = step.run(|step| self.charge(step, cents)).await?;
        self.pass(Point::AfterCharge).await;

        // The mailer knows no keys, but can tell what it has sent.
        let receipt = format!("{order:?}: reservation {reservation}, {cents} cents paid with {charge}");
        let step = attempt.prepare_step("receipt").recover(|step| self.was_mailed(step));
        step.run(|step| self.mail(step, &receipt)).await?;
        self.pass(Point::AfterReceipt).await;
        Ok(receipt)
    }

    async fn reserve(&self, db: &mut SqliteConnection, order: &str) -> Result<i64, Problem> {
        self.pass(Point::Reserving).await;
        let row =
            sqlx::query("INSERT INTO reservations (order_id) VALUES (?)").bind(order).execute(db).await?;
        self.pass(Point::Reserved).await;
        Ok(row.last_insert_rowid())
    }

    async fn charge(&self, step: Step, cents: u32) -> Result<String, Problem> {
        self.pass(Point::Charging).await;
        let charge = self.provider.charge(step.downstream_key(), cents).map_err(Problem::Outside)?;
        self.pass(Point::Charged).await;
        Ok(charge)
    }

    async fn mail(&self, step: Step, receipt: &str) -> Result<(), Problem> {
        self.pass(Point::Mailing).await;
        self.mailer.send(step.downstream_key(), receipt).map_err(Problem::Outside)?;
        self.pass(Point::Mailed).await;
        Ok(())
    }

    async fn was_mailed(&self, step: Unsettled) -> Result<Recovery<()>, BoxError> {
        Ok(if self.mailer.has_sent(&step.downstream_key)? { Recovery::Done(()) } else { Recovery::NotDone })
    }

    async fn pass(&self, point: Point) {
        if self.stop_at == Some(point) {
            println!("stopped at {point:?}; kill process {}", std::process::id());
            std::future::pending().await
        }
    }
}

#[derive(Debug, thiserror::Error)]
enum Problem {
    #[error("the shop's database failed: {0}")]
    Database(#[from] sqlx::Error),
    #[error("an outside service failed: {0}")]
    Outside(std::io::Error),
}

impl Failure for Problem {
    fn verdict(&self) -> Verdict {
        match self {
            Self::Database(_) => Verdict::Release,
            // It may have acted before it failed.
            Self::Outside(_) => Verdict::Unknown,
        }
    }
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> ExitCode {
    match run(Arguments::parse()).await {
        Ok(receipt) => {
            println!("{receipt}");
            ExitCode::SUCCESS
        }
        Err(error) => {
            eprintln!("error: {error}");
            ExitCode::FAILURE
        }
    }
}

async fn run(Arguments { folder, order, cents, stop_at }: Arguments) -> Result<String, BoxError> {
    std::fs::create_dir_all(&folder).map_err(|error| format!("{}: {error}", folder.display()))?;
    let store = SqliteStore::open_path(folder.join("shop.db")).await?;
    let database = store.database(store.pool());
    let table = "CREATE TABLE IF NOT EXISTS reservations (id INTEGER PRIMARY KEY, order_id TEXT NOT NULL)";
    sqlx::query(table).execute(database.pool()).await?;

    let (provider, mailer) = (Provider::at(folder.join("charges.log")), Mailer::at(folder.join("mail.log")));
    let shop = Shop { engine: Engine::new(store), database, provider, mailer, stop_at };
    let receipt = shop.checkout(&order, cents).await;
    shop.engine.drain(Duration::from_secs(10)).await;
    Ok(receipt?)
}
