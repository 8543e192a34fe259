//! New keys and replays on each store, beside the peer, the unbatched SQL baseline and nginx.

use crate::load::Load;
use crate::rig::{Rig, Store, Subject, repository};
use crate::rounds::{self, Row};
use crate::{Options, chart};

/// What each store is set beside: the peer where it has that store, and otherwise one statement for each write.
fn rival(store: Store) -> (&'static str, Subject) {
    match store {
        Store::Memory | Store::Redis => ("the peer", Subject::Peer(store)),
        _ => ("the baseline", Subject::Mode(store, "baseline")),
    }
}

pub(crate) fn run(rig: &Rig, options: &Options) -> anyhow::Result<String> {
    let mut rows = Vec::new();
    let layer = |label: String, store, load| Row::new(label, Subject::Layer(store), load);
    for store in Store::ALL {
        let (name, rival) = rival(store);
        rows.push(
            layer(format!("{store}, new keys"), store, Load::NEW_KEYS)
                .beside("bare", Subject::Bare)
                .beside(name, rival),
        );
        rows.push(
            layer(format!("{store}, a lone new key"), store, Load { connections: 1, ..Load::NEW_KEYS })
                .beside(name, rival),
        );
    }
    for store in Store::ALL {
        let row = layer(format!("{store}, replays"), store, Load::REPLAYS).beside("bare", Subject::Bare);
        rows.push(if store == Store::Redis { row.beside("the peer", Subject::Peer(store)) } else { row });
    }
    for (label, subject) in
        [("unguarded", Subject::UnguardedProxy), ("new keys on SQLite", Subject::Proxy(Store::Sqlite))]
    {
        rows.push(
            Row::new(format!("Proxy, {label}"), subject, Load::NEW_KEYS).beside("nginx", Subject::Nginx),
        );
    }
    let results = rounds::run(rig, options, rows)?;

    if options.write {
        let rate = |subject| results.rate((subject, Load::NEW_KEYS));
        let mut bars = vec![("Bare handler".to_owned(), rate(Subject::Bare), false)];
        for store in Store::ALL {
            let (name, rival) = rival(store);
            bars.push((format!("{store}: Onceward"), rate(Subject::Layer(store)), true));
            bars.push((format!("{store}: {name}"), rate(rival), false));
        }
        std::fs::write(repository().join("docs/performance.svg"), chart::bars("New keys a second", &bars))?;
    }
    Ok(format!("{}\n{}", results.rates(), results.latencies()))
}
