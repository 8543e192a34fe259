//! Other modes, numbers of connections and sizes of body, and memory.

use crate::Options;
use crate::bodies::Body;
use crate::load::Load;
use crate::report::{Table, megabytes, time, whole};
use crate::rig::{Rig, Store, Subject};
use crate::rounds::{self, Row};

const SQLITE: Subject = Subject::Layer(Store::Sqlite);
/// The stored form of the handler's response: its status, its one header and its body.
const RESPONSE_BYTES: f64 = 82.0;

pub(crate) fn run(rig: &Rig, options: &Options) -> anyhow::Result<String> {
    let results = rounds::run(rig, options, rows())?;
    let mut facts = Table::new(["Measure", "Result"]);
    let measures = [("large bodies", beside_uploads as fn(_, _, &mut _) -> _), ("memory", memory)];
    for (_, measure) in measures.iter().filter(|(name, _)| name.contains(&options.only)) {
        measure(rig, options, &mut facts)?;
    }
    Ok(format!("{}\n{facts}", results.rates()))
}

fn rows() -> Vec<Row> {
    let mut rows = Vec::new();
    for (work, mode, alone) in
        [("a transfer", "transfer", "transfer-alone"), ("one insert", "insert", "insert-alone")]
    {
        for store in Store::SQL {
            let row = Row::new(
                format!("Transactional, {work}, {store}"),
                Subject::Mode(store, mode),
                Load::NEW_KEYS,
            );
            rows.push(row.beside("its transaction alone", Subject::Mode(store, alone)));
        }
    }
    for store in Store::SQL {
        let row = Row::new(
            format!("Transactional, replays, {store}"),
            Subject::Mode(store, "insert"),
            Load::REPLAYS,
        );
        rows.push(row.beside("leased", Subject::Layer(store)));
    }
    let postgres = Subject::Layer(Store::Postgres);
    rows.extend([
        Row::new("Cached replays, PostgreSQL", Subject::Mode(Store::Postgres, "cached"), Load::REPLAYS)
            .beside("no cache", postgres),
        Row::new("Encrypted, SQLite", Subject::Mode(Store::Sqlite, "encrypted"), Load::NEW_KEYS)
            .beside("plain", SQLITE),
        Row::new("actix-web, Memory", Subject::Mode(Store::Memory, "actix"), Load::NEW_KEYS)
            .beside("bare", Subject::BareActix),
    ]);
    let crowd = Load { connections: 1024, ..Load::NEW_KEYS };
    for store in [Store::Redis, Store::Sqlite, Store::Postgres] {
        rows.push(
            Row::new(format!("1,024 connections, {store}"), Subject::Layer(store), crowd)
                .beside("bare", Subject::Bare),
        );
    }
    let storm = Load { connections: 1000, keys: 1, ..Load::NEW_KEYS };
    rows.push(Row::new("1,000 duplicates of one key, PostgreSQL", postgres, storm));
    for body in [
        Body::Empty,
        Body::Orders(10_000),
        Body::Orders(1_000_000),
        Body::Orders(30_000_000),
        Body::Members(100_000),
    ] {
        let connections = if matches!(body, Body::Empty | Body::Orders(..1_000_000)) { 64 } else { 4 };
        rows.push(
            Row::new(format!("SQLite, {body}"), SQLITE, Load { connections, body, keys: 0 })
                .beside("bare", Subject::Bare),
        );
    }
    rows
}

/// Small requests alone, and while two connections upload large bodies.
fn beside_uploads(rig: &Rig, options: &Options, facts: &mut Table) -> anyhow::Result<()> {
    let store = rig.fresh(Store::Sqlite)?;
    let server = rig.start(SQLITE, &store.url)?;
    let (small, large) = (
        Load { connections: 4, ..Load::NEW_KEYS },
        Load { connections: 2, body: Body::Orders(30_000_000), keys: 0 },
    );
    let (alone, port) = (small.measure(&server, options.seconds)?, server.port);
    let seconds = options.seconds;
    let uploads = std::thread::spawn(move || large.send(port, seconds + 3));
    std::thread::sleep(std::time::Duration::from_secs(2));
    let disturbed = small.send(port, seconds)?;
    let uploads = uploads.join().map_err(|_| anyhow::anyhow!("the uploads' thread panicked"))??;
    anyhow::ensure!(disturbed.errors + uploads.errors == 0 && uploads.requests > 0, "requests failed");
    facts.add([
        "Small requests on SQLite, alone: median, p99".into(),
        format!("{}, {}", time(alone.p50), time(alone.p99)),
    ]);
    let label = format!("The same beside {} uploads of 30 MB a second", whole(uploads.rate()));
    facts.add([label, format!("{}, {}", time(disturbed.p50), time(disturbed.p99))]);
    Ok(())
}

fn memory(rig: &Rig, _: &Options, facts: &mut Table) -> anyhow::Result<()> {
    for (name, subject) in
        [("Memory store", Subject::Layer(Store::Memory)), ("The peer's", Subject::Peer(Store::Memory))]
    {
        let server = rig.start(subject, "memory://")?;
        let empty = server.resident_bytes()?;
        Load::NEW_KEYS.measure(&server, 8)?;
        let each = (server.resident_bytes()? - empty) as f64 / server.executions()? as f64;
        facts.add([
            format!("{name}: resident bytes a record, beyond the response"),
            whole(each - RESPONSE_BYTES),
        ]);
    }
    let store = rig.fresh(Store::Sqlite)?;
    let proxy = rig.start(Subject::Proxy(Store::Sqlite), &store.url)?;
    std::thread::sleep(std::time::Duration::from_secs(2));
    facts.add(["An idle proxy on SQLite: resident memory".into(), megabytes(proxy.resident_bytes()?)]);
    Ok(())
}
