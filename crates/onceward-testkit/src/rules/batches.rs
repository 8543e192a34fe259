//! Many operations in one call.

use std::sync::Arc;
use std::task::{Context, Waker};
use std::time::Duration;

use onceward::store::Action::{self, Claim, Read, Release, TakeOver, Update};
use onceward::store::{Effect, Op, Owner, Record, Reply, Stamp, Store, Version, Write};
use tokio::time::timeout;

use super::probe::{Probe, assert_stored, done, each, ended, running, unstamped, with_head};

const STATES: usize = 4;
const ACTIONS: usize = 9;

/// Every action meets every state in a batch of the largest size, and each reply is in its operation's place.
pub async fn a_full_mixed_batch_is_answered_in_order(store: Arc<dyn Store>) {
    let probe = Probe::new(store).await;
    let ids = probe.ids(probe.store.capacity().batch.clamp(STATES * ACTIONS, 20_000));
    let claims = ids.iter().enumerate().filter_map(|(index, &id)| {
        let write = with_head(&running(), id.to_string().as_bytes());
        let state =
            [None, Some(ended(&write)), Some(done(&write)), Some(write)].into_iter().nth(index % STATES)?;
        Some(Op { id, action: Claim(state?) })
    });
    assert!(probe.apply(&claims.collect::<Vec<_>>()).await.iter().all(|reply| *reply == Reply::Applied));

    let before = probe.read_all(&ids).await;
    for (index, (id, record)) in ids.iter().zip(&before).enumerate() {
        let head = record.as_ref().map(|record| record.head.clone());
        assert_eq!(head, (index % STATES > 0).then(|| id.to_string().into()), "read {index} of the batch");
    }
    let op = |index: usize| Op { id: ids[index], action: action(index, before[index].as_ref()) };
    let ops: Vec<_> = (0..ids.len()).map(op).collect();
    let replies = probe.apply(&ops).await;
    let after = probe.read_all(&ids).await;
    for (index, ((op, reply), after)) in ops.iter().zip(replies).zip(after).enumerate() {
        assert_effect(&op.action, before[index].clone(), reply, after);
    }
}

/// A batch of the largest size may be all claims, all completions or all replays.
pub async fn a_full_batch_of_one_action_is_applied(store: Arc<dyn Store>) {
    let (probe, write) = (Probe::new(store).await, running());
    let ids = probe.make_all(probe.store.capacity().batch.min(20_000), &write).await;
    probe.must_all(&ids, Update(done(&write))).await;
    for reply in probe.apply(&each(&ids, &Claim(running()))).await {
        let Reply::Found(record) = reply else { panic!("a replay was answered {reply:?}") };
        assert_stored(&record, &done(&write));
    }
}

/// After a call is dropped at any point, the next call gets its own replies and its writes stand.
pub async fn a_dropped_call_does_not_disturb_the_next(store: Arc<dyn Store>) {
    let probe = Probe::new(store).await;
    for round in 0..24 {
        let abandoned = each(&probe.ids(probe.store.capacity().batch.min(50)), &Claim(running()));
        let mut call = probe.store.apply(&abandoned);
        if round % 2 == 0 {
            let _ = timeout(Duration::from_millis(round / 4), &mut call).await;
        } else {
            for _ in 0..=round / 2 {
                if call.as_mut().poll(&mut Context::from_waker(Waker::noop())).is_ready() {
                    break;
                }
                tokio::task::yield_now().await;
            }
        }
        drop(call);
        let id = probe.id();
        assert_eq!(probe.one(id, Read).await, Reply::Absent);
        probe.must_write(id, Claim(running())).await;
    }
}

/// One of the `ACTIONS` actions, with a head and result that no other operation has.
fn action(index: usize, stored: Option<&Record>) -> Action {
    let stranger = with_head(&running(), format!("{index:>80}").as_bytes());
    let stale = Version { owner: Owner::random(), lease_until: Default::default(), done: false };
    let seen = stored.map_or(stale, Record::version);
    let holder = Write { owner: seen.owner, ..stranger.clone() };
    match index / STATES % ACTIONS {
        0 => Read,
        1 => Claim(stranger),
        2 => TakeOver(seen, stranger),
        3 => TakeOver(stale, stranger),
        4 => Update(holder),
        5 => Update(Write { result: Some(index.to_string().into()), ..ended(&holder) }),
        6 => Update(done(&stranger)),
        7 => Release(holder.owner),
        _ => Release(stranger.owner),
    }
}

fn assert_effect(action: &Action, before: Option<Record>, reply: Reply, after: Option<Record>) {
    let stamp =
        before.as_ref().map(|record| Stamp { version: record.version(), expires_at: record.expires_at });
    let now = before.as_ref().map(|record| record.read_at).unwrap_or_default();
    let (before, after) = (before.map(unstamped), after.map(unstamped));
    let reply = if let Reply::Found(record) = reply { Reply::Found(unstamped(record)) } else { reply };
    let expected = match action.effect(stamp, now) {
        Effect::Show => (before.clone().map_or(Reply::Absent, Reply::Found), before.clone()),
        Effect::Answer(answer) => (answer, before.clone()),
        Effect::Delete => (Reply::Applied, None),
        Effect::Put(write) | Effect::Amend(write) => {
            assert_eq!(reply, Reply::Applied, "{action:?} on {before:?}");
            return assert_stored(&after.expect("a written record is absent"), write);
        }
    };
    assert_eq!((reply, after), expected, "{action:?} on {before:?}");
}
