//! What each action does to one record.

use std::sync::Arc;

use onceward::Timestamp;
use onceward::store::Action::{Claim, Read, Release, TakeOver, Update};
use onceward::store::{Op, Owner, Reply, Store, Version, Write};

use super::probe::{
    KEEP, LEASE, MS, Probe, assert_stored, done, ended, every_state, running, unstamped, with_head,
};

/// A read of an unused id answers `Absent`, and makes no record.
pub async fn a_read_of_nothing_is_absent(store: Arc<dyn Store>) {
    let probe = Probe::new(store).await;
    let id = probe.id();
    assert_eq!(probe.one(id, Read).await, Reply::Absent);
    assert_eq!(probe.one(id, Read).await, Reply::Absent);
}

/// A claim stores all of its write, also one that has no lease or already has a result.
pub async fn a_claim_makes_an_absent_record(store: Arc<dyn Store>) {
    let probe = Probe::new(store).await;
    for write in every_state() {
        probe.must_write(probe.id(), Claim(write)).await;
    }
}

/// A claim on a record in any state answers `Found`, also to the record's owner, and changes not even its times.
pub async fn a_claim_shows_an_existing_record_and_writes_nothing(store: Arc<dyn Store>) {
    let probe = Probe::new(store).await;
    for write in every_state() {
        let id = probe.make(&write).await;
        let before = probe.stored(id).await;
        for owner in [Owner::random(), write.owner] {
            let rival =
                Write { owner, lease: 2 * LEASE, keep: 2 * KEEP, ..with_head(&running(), b"a longer head") };
            let Reply::Found(shown) = probe.one(id, Claim(rival)).await else {
                panic!("{before:?} was not shown")
            };
            assert_eq!(shown.lapsed(), write.result.is_none() && write.lease.is_zero(), "{shown:?}");
            assert_eq!(Some(unstamped(shown)), before);
            assert_eq!(probe.stored(id).await, before);
        }
    }
}

/// A takeover leaves nothing of the old record, not its longer head and not its result.
pub async fn a_takeover_replaces_the_whole_record(store: Arc<dyn Store>) {
    let probe = Probe::new(store).await;
    for old in every_state() {
        for new in every_state() {
            let id = probe.make(&with_head(&old, b"a longer head")).await;
            let seen = probe.found(id).await.version();
            probe.must_write(id, TakeOver(seen, Write { keep: 2 * KEEP, ..new })).await;
        }
    }
}

/// A takeover is refused if the owner, the lease's end or the presence of a result differs, or nothing is there.
pub async fn a_takeover_needs_the_exact_version(store: Arc<dyn Store>) {
    let probe = Probe::new(store).await;
    for write in every_state() {
        let id = probe.make(&write).await;
        let seen = probe.found(id).await.version();
        for stale in [
            Version { owner: Owner::random(), ..seen },
            Version { lease_until: seen.lease_until + MS, ..seen },
            Version { lease_until: Timestamp(seen.lease_until.0 - 1), ..seen },
            Version { done: !seen.done, ..seen },
        ] {
            probe.must_refuse(id, TakeOver(stale, running())).await;
        }
        probe.must_refuse(probe.id(), TakeOver(seen, running())).await;
    }
}

/// An update sets both times anew, to later or to earlier ones, and a zero lease has lapsed at once.
pub async fn an_update_renews_or_ends_the_lease(store: Arc<dyn Store>) {
    let (probe, write) = (Probe::new(store).await, running());
    let id = probe.make(&write).await;
    for (lease, keep) in [(3 * LEASE, 2 * KEEP), (LEASE, KEEP)] {
        assert!(!probe.must_write(id, Update(Write { lease, keep, ..write.clone() })).await.lapsed());
    }
    assert!(probe.must_write(id, Update(ended(&write))).await.lapsed());
}

/// An update with a result completes the record, whose lease then ends at the time of completion.
pub async fn an_update_with_a_result_completes_the_record(store: Arc<dyn Store>) {
    let (probe, write) = (Probe::new(store).await, running());
    let id = probe.make(&write).await;
    assert!(!probe.must_write(id, Update(Write { keep: 2 * KEEP, ..done(&write) })).await.lapsed());
}

/// Until someone takes over, the owner of a lapsed lease can still renew, complete and release.
pub async fn a_lapsed_lease_still_belongs_to_its_owner(store: Arc<dyn Store>) {
    let (probe, write) = (Probe::new(store).await, running());
    let ids = probe.make_all(3, &Write { lease: MS, ..write.clone() }).await;
    probe.wait_past(MS).await;
    assert!(probe.found(ids[0]).await.lapsed());
    probe.must_write(ids[0], Update(write.clone())).await;
    probe.must_write(ids[1], Update(done(&write))).await;
    probe.must(ids[2], Release(write.owner)).await;
}

/// An update with a head that is not longer is applied, but leaves the stored head.
pub async fn an_update_replaces_the_head_only_by_a_longer_one(store: Arc<dyn Store>) {
    let (probe, write) = (Probe::new(store).await, running());
    let id = probe.make(&write).await;
    // Longer in bytes, though not in characters, and lower in order.
    let longer = with_head(&write, "Aééé".as_bytes());
    probe.must_write(id, Update(longer.clone())).await;
    for late in
        [with_head(&write, b"zzzzzzz"), with_head(&ended(&write), b""), with_head(&done(&write), b"zz")]
    {
        let late = Write { keep: 2 * KEEP, ..late };
        probe.must(id, Update(late.clone())).await;
        assert_stored(&probe.found(id).await, &with_head(&late, &longer.head));
    }
    let id = probe.make(&write).await;
    probe.must_write(id, Update(done(&longer))).await;
}

/// An update or release with another token is refused, even if one bit alone differs.
pub async fn only_the_owner_updates_or_releases(store: Arc<dyn Store>) {
    let probe = Probe::new(store).await;
    for write in every_state() {
        let id = probe.make(&write).await;
        for byte in [0, 15] {
            let mut stranger = with_head(&running(), b"a longer head");
            stranger.owner = write.owner;
            stranger.owner.0[byte] ^= 0x20;
            for action in [Update(stranger.clone()), Update(done(&stranger)), Release(stranger.owner)] {
                probe.must_refuse(id, action).await;
            }
        }
    }
}

/// Not even its owner can renew, complete again or release a record that has a result.
pub async fn a_done_record_is_neither_updated_nor_released(store: Arc<dyn Store>) {
    let (probe, write) = (Probe::new(store).await, running());
    let id = probe.make(&write).await;
    probe.must(id, Update(done(&write))).await;
    let other_result = Write { result: Some("other".into()), ..ended(&write) };
    for action in [Update(write.clone()), Update(other_result), Release(write.owner)] {
        probe.must_refuse(id, action).await;
    }
}

/// An update or release of an absent record is refused, and makes none.
pub async fn an_absent_record_is_neither_updated_nor_released(store: Arc<dyn Store>) {
    let (probe, write) = (Probe::new(store).await, running());
    for action in [Update(write.clone()), Update(done(&write)), Release(write.owner)] {
        probe.must_refuse(probe.id(), action).await;
    }
}

/// After a release the record is absent, and the next claim gets it.
pub async fn a_release_frees_the_id(store: Arc<dyn Store>) {
    let (probe, write) = (Probe::new(store).await, with_head(&running(), b"a longer head"));
    let id = probe.make(&write).await;
    probe.must(id, Release(write.owner)).await;
    assert_eq!(probe.read(id).await, None);
    probe.must_write(id, Claim(running())).await;
}

/// A holder that was taken over can do nothing to its successor's record.
pub async fn a_superseded_owner_changes_nothing(store: Arc<dyn Store>) {
    let (probe, write) = (Probe::new(store).await, running());
    let id = probe.make(&ended(&write)).await;
    let seen = probe.found(id).await.version();
    probe.must(id, TakeOver(seen, running())).await;
    for action in [Update(write.clone()), Update(done(&write)), Release(write.owner), TakeOver(seen, write)] {
        probe.must_refuse(id, action).await;
    }
}

/// An operation whose reply was lost can be sent again.
pub async fn every_action_is_harmless_when_sent_twice(store: Arc<dyn Store>) {
    let (probe, first, second) = (Probe::new(store).await, running(), running());
    let id = probe.id();
    let claimed = probe.must_write(id, Claim(first.clone())).await;
    let Reply::Found(shown) = probe.one(id, Claim(first.clone())).await else {
        panic!("the claim was not shown")
    };
    assert_eq!(unstamped(shown), unstamped(claimed));

    probe.must_write(id, Update(first.clone())).await;
    let seen = probe.must_write(id, Update(first.clone())).await.version();
    for action in [TakeOver(seen, second.clone()), Update(done(&second))] {
        probe.must_write(id, action.clone()).await;
        probe.must_refuse(id, action).await;
    }

    let id = probe.make(&first).await;
    probe.must(id, Release(first.owner)).await;
    probe.must_refuse(id, Release(first.owner)).await;
    probe.must(id, Claim(second)).await;
    probe.must_refuse(id, Release(first.owner)).await;
}

/// If a store answers `apply_now`, it does so from the same records as `apply`.
pub async fn apply_now_agrees_with_apply(store: Arc<dyn Store>) {
    let (probe, write) = (Probe::new(store).await, running());
    let id = probe.id();
    let now = |action| probe.store.apply_now(&Op { id, action });
    let Some(reply) = now(Claim(write.clone())) else {
        return assert_eq!(probe.read(id).await, None, "`apply_now` gave no reply, yet wrote");
    };
    assert_eq!(reply, Reply::Applied);
    assert_stored(&probe.found(id).await, &write);
    probe.must(id, Update(done(&write))).await;
    assert_eq!(now(Release(write.owner)), Some(Reply::Refused));
    let Some(Reply::Found(shown)) = now(Read) else { panic!("the record was not shown") };
    assert_stored(&shown, &done(&write));
}
