//! Listing records.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use onceward::store::Action::{Claim, Release, TakeOver, Update};
use onceward::store::{Record, RecordId, Scan, Store, Write};

use super::probe::{MS, Probe, done, ended, every_state, id_under, running, succeed, unstamped};

/// A scan shows each unexpired record as a read does, except that it may cut a result to its first byte.
pub async fn a_scan_shows_unexpired_records_as_they_are(store: Arc<dyn Store>) {
    let probe = Probe::new(store).await;
    let mut ids = BTreeSet::new();
    for write in every_state() {
        ids.insert(probe.make(&write).await);
    }
    probe.make_expired(2, &running()).await;
    let listed = list(&probe, &probe.prefix, false).await;
    assert_eq!(keys(&listed), ids);
    let cut =
        |record: Record| Record { result: record.result.clone().map(|r| r.slice(..1)), ..unstamped(record) };
    for (id, record) in listed {
        let read = probe.found(id).await;
        assert_eq!(record.lapsed(), read.lapsed(), "{record:?}");
        assert_eq!(cut(record), cut(read));
    }
}

/// Pages are about as large as asked, and miss no lasting record while others are deleted in between.
pub async fn following_the_cursors_gives_every_record(store: Arc<dyn Store>) {
    let (probe, write) = (Probe::new(store).await, ended(&running()));
    for lapsed_only in [false, true] {
        let mut missing = BTreeSet::from_iter(probe.make_all(300, &write).await);
        let mut scan = Scan { prefix: probe.prefix.to_vec(), lapsed_only, cursor: None, limit: 25 };
        let pages = async {
            loop {
                let page = probe.store.scan(&scan).await?;
                assert!(page.records.len() <= 150, "a page of about 25 has {} records", page.records.len());
                let new: Vec<_> =
                    page.records.iter().map(|(id, _)| *id).filter(|id| missing.remove(id)).collect();
                probe.must_all(&new[..new.len() / 2], Release(write.owner)).await;
                let Some(next) = page.next else { return Ok(()) };
                scan.cursor = Some(next);
                tokio::task::yield_now().await;
            }
        };
        succeed("a scan to the end", pages).await;
        assert!(missing.is_empty(), "the scan missed {} of 300 records", missing.len());
    }
}

/// A prefix of any length is matched as bytes, also where those are wildcards or have no successor.
pub async fn a_scan_matches_its_prefix_as_bytes(store: Arc<dyn Store>) {
    let probe = Probe::new(store).await;
    let odd = b"\0*?[]\\%_aA\xfe\xff".iter().map(std::slice::from_ref).chain([&b"\xfe\xff"[..], b"\xff\xff"]);
    let mut prefixes: Vec<_> = odd.map(|bytes| [&probe.prefix, bytes].concat()).collect();
    prefixes.extend([vec![], vec![0xFF; 2], probe.prefix.to_vec()]);
    let ids: Vec<_> = prefixes.iter().map(|prefix| id_under(prefix)).collect();
    prefixes.extend([16, 31, 32].map(|length| ids[0].0[..length].to_vec()));
    probe.must_all(&ids, Claim(ended(&running()))).await;
    for prefix in prefixes {
        for lapsed_only in [false, true] {
            let listed = list(&probe, &prefix, lapsed_only).await;
            // Short prefixes also match the records of other tests.
            for id in ids.iter().chain(listed.keys()) {
                assert_eq!(listed.contains_key(id), id.0.starts_with(&prefix), "{id} under {prefix:02x?}");
            }
        }
    }
}

/// `lapsed_only` finds a lease however it ended, and no record that was since settled or has expired.
pub async fn a_scan_for_lapsed_records_finds_just_those(store: Arc<dyn Store>) {
    let (probe, write) = (Probe::new(store).await, running());
    let ran_out = probe.make(&Write { lease: MS, ..write.clone() }).await;
    let [given_up, _still_running] = [probe.make(&write).await, probe.make(&write).await];
    probe.must(given_up, Update(ended(&write))).await;
    let reopened = probe.make(&done(&write)).await;
    probe.must(reopened, TakeOver(probe.found(reopened).await.version(), ended(&running()))).await;

    let settled = probe.make_all(4, &ended(&write)).await;
    probe.must(settled[0], Update(write.clone())).await;
    probe.must(settled[1], Update(done(&write))).await;
    probe.must(settled[2], Release(write.owner)).await;
    probe.must(settled[3], TakeOver(probe.found(settled[3]).await.version(), running())).await;
    probe.make_expired(1, &write).await;

    let listed = list(&probe, &probe.prefix, true).await;
    assert_eq!(keys(&listed), BTreeSet::from([ran_out, given_up, reopened]));
    assert!(listed.values().all(Record::lapsed), "{listed:?}");
}

async fn list(probe: &Probe, prefix: &[u8], lapsed_only: bool) -> BTreeMap<RecordId, Record> {
    let mut scan = Scan { prefix: prefix.to_vec(), lapsed_only, cursor: None, limit: 1000 };
    let pages = async {
        let mut records = BTreeMap::new();
        loop {
            let page = probe.store.scan(&scan).await?;
            records.extend(page.records);
            let Some(next) = page.next else { return Ok(records) };
            scan.cursor = Some(next);
            tokio::task::yield_now().await;
        }
    };
    succeed("a scan to the end", pages).await
}

fn keys(records: &BTreeMap<RecordId, Record>) -> BTreeSet<RecordId> {
    records.keys().copied().collect()
}
