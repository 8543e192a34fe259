//! What a store must hold exactly, and what it says about itself.

use std::sync::Arc;

use onceward::store::Action::{Claim, Release, TakeOver, Update};
use onceward::store::{Bytes, Owner, Store, Write};

use super::probe::{MS, Probe, assert_stored, done, ended, running, succeed, with_head};

/// Heads and results come back byte for byte, whichever action wrote them. A head may be empty.
pub async fn heads_and_results_are_any_bytes(store: Arc<dyn Store>) {
    let probe = Probe::new(store).await;
    let every_byte: Vec<u8> = (0..=255).cycle().take(70_000).collect();
    let samples: [&[u8]; 8] = [
        b"",
        b"\0",
        b"0",
        b"1e3",
        b" padded \0 ",
        b"\xff\xfe\r\n",
        b"'); -- \\ \" %s $1 ? {,} NULL",
        &every_byte,
    ];
    for sample in samples {
        let result = Bytes::copy_from_slice(if sample.is_empty() { b"\0" } else { sample });
        let write = with_head(&running(), sample);
        let completion = Write { result: Some(result), ..ended(&write) };
        let id = probe.id();
        probe.must_write(id, Claim(write)).await;
        let seen = probe.must_write(id, Update(completion.clone())).await.version();
        probe.must_write(id, TakeOver(seen, Write { owner: Owner::random(), ..completion.clone() })).await;
        probe.must_write(probe.id(), Claim(completion)).await;
    }
}

/// Tokens are compared as bytes, whatever those would mean as text or as a number.
pub async fn owners_are_any_bytes(store: Arc<dyn Store>) {
    let probe = Probe::new(store).await;
    for (own, other) in [(0, b' '), (b' ', 0), (b'a', b'A'), (0xFF, 0xFE), (b'1', b'2')] {
        let (write, mut stranger) = (Write { owner: Owner([own; 16]), ..running() }, Owner([own; 16]));
        stranger.0[15] = other;
        let id = probe.id();
        probe.must_write(id, Claim(write.clone())).await;
        probe.must_refuse(id, Release(stranger)).await;
        probe.must(id, Release(write.owner)).await;
    }
}

/// A result of 5 MB, or of the store's stated limit if that is less, comes back whole.
pub async fn a_large_result_is_kept_whole(store: Arc<dyn Store>) {
    let (probe, write) = (Probe::new(store).await, running());
    let size = probe.store.capacity().result_bytes.min(5_000_000);
    let result = (0..=250).cycle().take(size).collect();
    let id = probe.make(&write).await;
    let seen = probe.must_write(id, Update(Write { result: Some(result), ..ended(&write) })).await.version();
    probe.must(id, TakeOver(seen, Write { keep: MS, ..done(&running()) })).await;
}

/// Every byte of an id counts, and ids are not compared as text.
pub async fn ids_that_differ_in_one_byte_are_different_records(store: Arc<dyn Store>) {
    let probe = Probe::new(store).await;
    let base = probe.id();
    let flipped = (0..32).map(|position| (position, base.0[position] ^ 1));
    let lookalikes = [6, 31].into_iter().flat_map(|position| b"aA \0{}\xfe\xff".map(|byte| (position, byte)));
    let mut ids = vec![base];
    for (position, byte) in flipped.chain(lookalikes) {
        let mut id = base;
        id.0[position] = byte;
        ids.push(id);
    }
    ids.sort_unstable();
    ids.dedup();
    let writes: Vec<_> = ids.iter().map(|_| running()).collect();
    for (&id, write) in ids.iter().zip(&writes) {
        probe.must(id, Claim(write.clone())).await;
    }
    for (record, write) in probe.read_all(&ids).await.into_iter().zip(&writes) {
        assert_stored(&record.expect("a claimed record is absent"), write);
    }
}

/// A store states a usable capacity, its durability, and a location with no password.
pub async fn a_store_describes_itself(store: Arc<dyn Store>) {
    let capacity = store.capacity();
    assert!(capacity.lanes > 0 && capacity.batch > 0 && capacity.result_bytes > 0, "{capacity:?}");
    assert_ne!(succeed("asking for durability", store.durability()).await.detail, "");
    let location = store.location();
    assert_ne!(location, "");
    let password = location.split_once("://").and_then(|(_, rest)| rest.split_once('@')?.0.split_once(':'));
    assert!(password.is_none_or(|(_, text)| text.chars().all(|c| c == '*')), "the location holds a password");
}
