//! Leases, expiry and sweeping.

use std::sync::Arc;
use std::time::Duration;

use onceward::store::Action::{Claim, Release, TakeOver, Update};
use onceward::store::{FOREVER, Record, RecordId, Reply, Store, Write};

use super::probe::{MS, Probe, SKEW, assert_stored, done, ended, every_state, running, succeed, with_head};

/// A record is there for its lease and then for `keep`, and absent afterwards with no sweep.
pub async fn a_record_expires_after_its_lease_and_keep(store: Arc<dyn Store>) {
    let probe = Probe::new(store).await;
    let write = Write { lease: 600 * MS, keep: 600 * MS, ..running() };
    let earliest = probe.now().await + write.lease + write.keep;
    let id = probe.make(&write).await;
    while let Some(record) = probe.read(id).await {
        assert!(record.read_at < record.expires_at + SKEW, "an expired record was read: {record:?}");
        assert_stored(&record, &write);
        assert!(record.lease_until <= record.read_at + write.lease, "the lease is too long: {record:?}");
        probe.wait_past(Duration::ZERO).await;
    }
    let now = probe.now().await;
    assert!(earliest <= now + SKEW, "a record that expires after {earliest} was gone at {now}");
}

/// Each action treats an expired record as it treats none.
pub async fn an_expired_record_counts_as_absent(store: Arc<dyn Store>) {
    let probe = Probe::new(store).await;
    for write in [with_head(&running(), b"a longer head"), done(&running())] {
        // Each action gets a record that nothing has touched, since a store may delete what it finds expired.
        let ids = probe.make_expired(5, &write).await;
        assert_eq!(probe.read(ids[0]).await, None);
        assert_eq!(probe.one(ids[1], Update(Write { result: None, ..write.clone() })).await, Reply::Refused);
        assert_eq!(probe.one(ids[2], Update(done(&write))).await, Reply::Refused);
        assert_eq!(probe.one(ids[3], Release(write.owner)).await, Reply::Refused);
        assert_eq!(probe.read_all(&ids[..4]).await, [None, None, None, None]);
        probe.must_write(ids[4], Claim(running())).await;
    }
    let (id, record) = short_lived(&probe, &ended(&running()), |id| probe.read(id)).await;
    assert_eq!(probe.one(id, TakeOver(record.version(), running())).await, Reply::Refused);
}

/// A renewal, a completion and a takeover each keep a record beyond the expiry that it had.
pub async fn a_write_postpones_expiry(store: Arc<dyn Store>) {
    let (probe, write) = (Probe::new(store).await, running());
    for (next, takes_over) in [(write.clone(), false), (done(&write), false), (running(), true)] {
        let (probe, next) = (&probe, &next);
        let rewrite = |id| async move {
            let record = probe.read(id).await?;
            let action =
                if takes_over { TakeOver(record.version(), next.clone()) } else { Update(next.clone()) };
            (probe.one(id, action).await == Reply::Applied).then_some(record)
        };
        let (id, _) = short_lived(probe, &ended(&write), rewrite).await;
        assert_stored(&probe.found(id).await, next);
    }
}

/// `keep` counts from completion, even where the claim's lease would have lasted longer.
pub async fn a_completion_can_bring_expiry_forward(store: Arc<dyn Store>) {
    let (probe, write) = (Probe::new(store).await, running());
    let id = probe.make(&write).await;
    probe.must(id, Update(Write { keep: MS, ..done(&write) })).await;
    probe.wait_past(MS).await;
    assert_eq!(probe.read(id).await, None);
}

/// The longest lease and retention are stored to the millisecond.
pub async fn forever_does_not_overflow(store: Arc<dyn Store>) {
    let probe = Probe::new(store).await;
    let (id, forever) = (probe.id(), || Write { lease: FOREVER, keep: FOREVER, ..running() });
    let seen = probe.must_write(id, Claim(forever())).await.version();
    let write = forever();
    probe.must_write(id, TakeOver(seen, write.clone())).await;
    probe.must_write(id, Update(write.clone())).await;
    let seen = probe.must_write(id, Update(done(&write))).await.version();
    // Leaves nothing behind for a thousand years.
    probe.must_write(id, TakeOver(seen, running())).await;
}

/// A sweep leaves running, lapsed and done records, and those made where an expired one was.
pub async fn a_sweep_removes_no_live_record(store: Arc<dyn Store>) {
    let probe = Probe::for_sweeping(store).await;
    let mut live = Vec::new();
    for write in every_state() {
        live.push((probe.make(&write).await, write));
    }
    let (expired, write) = (probe.make_expired(100, &running()).await, running());
    let reclaim = async {
        for ids in expired.chunks(10) {
            probe.must_all(ids, Claim(write.clone())).await;
        }
    };
    tokio::join!(reclaim, sweep_all(&probe, 10), sweep_all(&probe, 10));
    sweep_all(&probe, 1000).await;
    live.extend(expired.iter().map(|&id| (id, write.clone())));
    for (id, write) in live {
        assert_stored(&probe.found(id).await, &write);
    }
}

/// A sweep deletes about as many records as it is asked to, and a short count means that none are left.
pub async fn sweeps_are_bounded_and_come_to_an_end(store: Arc<dyn Store>) {
    let probe = Probe::for_sweeping(store).await;
    let ids = probe.make_expired(400, &done(&running())).await;
    let counts = sweep_all(&probe, 40).await;
    assert!(counts.iter().all(|&count| count <= 200), "sweeps of about 40 deleted {counts:?}");
    let left = succeed("a sweep", probe.store.sweep(1000)).await;
    assert!(left < 40, "{left} expired records were left after sweeps of 40 that deleted {counts:?}");
    probe.must_all(&ids, Claim(running())).await;
}

async fn sweep_all(probe: &Probe, limit: usize) -> Vec<usize> {
    let sweeps = async {
        let mut counts = Vec::new();
        while counts.last().is_none_or(|&count| count >= limit) {
            counts.push(probe.store.sweep(limit).await?);
            tokio::task::yield_now().await;
        }
        Ok(counts)
    };
    succeed("sweeping to the end", sweeps).await
}

/// Makes a record that soon expires, lets `meanwhile` act on it, and waits until that expiry has passed. If a slow
/// machine makes `meanwhile` come too late, it gives nothing, and gets a longer-lived record.
async fn short_lived<F: Future<Output = Option<Record>>>(
    probe: &Probe,
    write: &Write,
    meanwhile: impl Fn(RecordId) -> F,
) -> (RecordId, Record) {
    for keep in [300, 1500, 6000, 20_000].map(Duration::from_millis) {
        let id = probe.make(&Write { keep, ..write.clone() }).await;
        if let Some(record) = meanwhile(id).await {
            probe.wait_past(keep).await;
            return (id, record);
        }
    }
    panic!("a record that had not expired could not be read or written");
}
