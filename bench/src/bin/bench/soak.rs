//! A long run with a ttl of 10 seconds, on SQLite and PostgreSQL at once, to see that sweeping keeps up.

use anyhow::ensure;

use crate::Options;
use crate::load::Load;
use crate::report::{Table, megabytes, time, whole};
use crate::rig::{Rig, Store, Subject};

pub(crate) fn run(rig: &Rig, options: &Options) -> anyhow::Result<String> {
    let mut subjects = Vec::new();
    for store in
        [Store::Sqlite, Store::Postgres].into_iter().filter(|store| store.to_string().contains(&options.only))
    {
        let fresh = rig.fresh(store)?;
        subjects.push((rig.start(Subject::Mode(store, "short-ttl"), &fresh.url)?, fresh, store));
    }
    let headings = subjects.iter().flat_map(|(_, _, store)| {
        [format!("{store}: keys/s"), "p99".into(), "Memory".into(), "On disk".into()]
    });
    let mut table = Table::new(["Minute".to_owned()].into_iter().chain(headings));
    for minute in 1..=options.minutes {
        let start = |port| std::thread::spawn(move || Load::NEW_KEYS.send(port, 60));
        let loads: Vec<_> = subjects.iter().map(|(server, ..)| start(server.port)).collect();
        let mut cells = vec![minute.to_string()];
        for (load, (server, fresh, _)) in loads.into_iter().zip(&subjects) {
            let sample = load.join().map_err(|_| anyhow::anyhow!("the load's thread panicked"))??;
            ensure!(sample.errors == 0, "requests failed: {sample:?}");
            cells.extend([
                whole(sample.rate()),
                time(sample.p99),
                megabytes(server.resident_bytes()?),
                megabytes(fresh.size()?),
            ]);
        }
        eprintln!("{}", cells.join("  "));
        table.add(cells);
    }
    Ok(table.to_string())
}
