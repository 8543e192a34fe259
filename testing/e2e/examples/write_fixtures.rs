//! Writes the fixtures of the current stored format into a new folder. See `fixtures/README.md`.

#[path = "../tests/fixtures/shop.rs"]
mod shop;

use std::path::Path;
use std::process::Command;
use std::{env, fs};

use anyhow::{Context, Result, ensure};
use onceward_servers::{Mysql, PASSWORD, Postgres, Redis};

use crate::shop::{ACME, ALICE, BankError, KEYRING, Shop};

#[tokio::main]
async fn main() -> Result<()> {
    let version = env::args().nth(1).context("name the new version's folder, such as v3")?;
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("fixtures").join(version);
    ensure!(!folder.exists(), "{} exists, and a version's fixtures never change", folder.display());
    let files = [
        ("records.sqlite", sqlite().await?),
        ("postgres.sql", postgres().await?.into()),
        ("mariadb.sql", mariadb().await?.into()),
        ("redis.txt", redis().await.into()),
    ];
    fs::create_dir(&folder)?;
    for (name, content) in files {
        fs::write(folder.join(name), content)?;
    }
    Ok(())
}

async fn fill(url: &str) {
    let shop = Shop::open(url, None).await;
    let requests =
        [("/orders", "bound", ALICE), ("/invoices", "scoped", ACME), ("/cards", "not-stored", ALICE)];
    for (path, key, caller) in requests {
        assert_eq!(shop.post(path, key, caller).await.status(), 201);
    }
    shop.charge("result", Ok("reçu 1")).await.unwrap();
    shop.charge("kept-error", Err(BankError::Declined { reason: "no funds".into() })).await.unwrap_err();
    shop.charge("unknown", Err(BankError::TimedOut)).await.unwrap_err();
    shop.checkout("steps", "reçu 3", Err(BankError::Unreachable)).await.unwrap_err();
    assert!(shop.consume("event").await.should_ack());
    assert_eq!(shop.close().await, 9);

    let shop = Shop::open(url, Some(KEYRING)).await;
    shop.charge("encrypted", Ok("reçu 2")).await.unwrap();
    assert_eq!(shop.close().await, 1);
}

async fn sqlite() -> Result<Vec<u8>> {
    let folder = tempfile::tempdir()?;
    let file = folder.path().join("onceward.db");
    let url = format!("sqlite://{}", file.display());
    fill(&url).await;
    let pool = sqlx::SqlitePool::connect(&url).await?;
    let is_blocked: bool = sqlx::query_scalar("PRAGMA wal_checkpoint(TRUNCATE)").fetch_one(&pool).await?;
    ensure!(!is_blocked, "some records are still in the write-ahead log");
    Ok(fs::read(file)?)
}

async fn postgres() -> Result<String> {
    let server = Postgres::start();
    let url = server.new_database();
    fill(&url).await;
    dump(Command::new("pg_dump").args(["--inserts", "--no-owner", "--no-privileges", &url]))
}

async fn mariadb() -> Result<String> {
    let server = Mysql::start();
    let url = server.new_database();
    fill(&url).await;
    dump(
        Command::new("mariadb-dump")
            .args(["--no-defaults", "--compact", "--hex-blob", "--skip-extended-insert"])
            .args(["--host=127.0.0.1", &format!("--port={}", server.port())])
            .args(["--user=onceward", &format!("--password={PASSWORD}")])
            .args(url.rsplit('/').next()),
    )
}

/// One command for each key, with its expiry, since that also says when its lease ended.
async fn redis() -> String {
    let server = Redis::start();
    fill(&server.url()).await;
    let keys = server.cli(&["KEYS", "onceward:r:*"]);
    let commands = keys.lines().map(|key| {
        let (value, expiry) = (server.cli(&["--no-raw", "GET", key]), server.cli(&["PEXPIRETIME", key]));
        format!("SET\t{key}\t{value}\tPXAT\t{expiry}\n")
    });
    commands.collect()
}

/// What the tool prints, less the lines that only its own version of the client understands.
fn dump(tool: &mut Command) -> Result<String> {
    let output = tool.output().with_context(|| format!("{:?} does not start", tool.get_program()))?;
    ensure!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    let is_portable = |line: &&str| !["\\", "/*M!", "-- Dumped "].iter().any(|start| line.starts_with(start));
    Ok(String::from_utf8(output.stdout)?.lines().filter(is_portable).flat_map(|line| [line, "\n"]).collect())
}
