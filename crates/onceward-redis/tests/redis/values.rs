use std::time::Duration;

use onceward::Timestamp;
use onceward::store::{Action, Op, Owner, Reply, Scan, Store, Write};
use onceward_redis::redis::cmd;
use onceward_servers::Redis;

use crate::support::*;

fn value(state: u8, result: &[u8], date: &[u8]) -> Vec<u8> {
    let keep_an_hour = [0, 0, 0, 0, 0, 0x36, 0xee, 0x80];
    [&[1, state][..], &[7; 16], &keep_an_hour, &[0, 0, 0, result.len() as u8], result, b"head", date].concat()
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn the_storage_format_is_pinned() {
    let server = Redis::shared();
    let (store, id, other) = (open(&server.url()).await, new_id(), new_id());
    let stored = |id| raw::<Vec<u8>>(server, cmd("GET").arg(format!("onceward:r:{}", hex::encode(id))));

    one(&store, id, claim()).await;
    assert_eq!(stored(id.0), value(0, b"", b""));
    let expiry = Timestamp(raw(server, cmd("PEXPIRETIME").arg(key(id))));
    let record = found(one(&store, id, Action::Read).await);
    assert_eq!((record.lease_until + HOUR, record.expires_at), (expiry, expiry));

    one(&store, id, complete()).await;
    let completed = found(one(&store, id, claim()).await).lease_until;
    assert_eq!(stored(id.0), value(2, b"result", &completed.0.to_be_bytes()));

    one(&store, other, Action::Claim(done())).await;
    assert_eq!(stored(other.0), value(1, b"result", b""));
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn an_unreadable_value_is_found_with_no_head_and_spares_its_batch() {
    let server = Redis::start();
    let store = open(&server.url()).await;
    let good = value(2, b"result", &1000_i64.to_be_bytes());
    let changed = |at: usize, byte| [&good[..at], &[byte], &good[at + 1..]].concat();
    let spoilt = [
        Vec::new(),
        b"text".to_vec(),
        good[..18].to_vec(),
        good[..34].to_vec(),
        changed(0, 2),
        changed(1, 3),
        changed(18, 0x7f),
        changed(18, 0xff),
        changed(26, 0xff),
        changed(29, 0),
        changed(good.len() - 8, 0xff),
        // With no expiry, the end of its lease is not known.
        [&[1, 0, 9][..], &value(0, b"", b"")[3..]].concat(),
    ];
    let ids: Vec<_> = (0..=spoilt.len()).map(|_| new_id()).collect();
    raw::<()>(&server, cmd("RPUSH").arg(key(ids[0])).arg("a list"));
    for (id, value) in ids[1..].iter().zip(spoilt) {
        raw::<()>(&server, cmd("SET").arg(key(*id)).arg(value));
    }

    for action in [claim(), Action::Read, complete(), Action::Release(OWNER)] {
        let held = new_id();
        one(&store, held, claim()).await;
        let mut ops: Vec<_> = ids.iter().map(|&id| Op { id, action: action.clone() }).collect();
        ops.extend([Op { id: new_id(), action: claim() }, Op { id: held, action: complete() }]);
        let mut replies = store.apply(&ops).await.unwrap();
        assert_eq!(replies.split_off(ids.len()), [Reply::Applied, Reply::Applied]);
        for reply in replies {
            if matches!(action, Action::Claim(_) | Action::Read) {
                let record = found(reply);
                assert!(record.head.is_empty() && !record.lapsed(), "{record:?}");
            } else {
                assert_eq!(reply, Reply::Refused);
            }
        }
    }

    let listed = list(&store, Scan { limit: 100, ..Scan::default() }).await;
    for id in ids {
        let replace = Action::TakeOver(listed[&id].version(), done());
        assert_eq!(one(&store, id, replace.clone()).await, Reply::Applied);
        assert_eq!(one(&store, id, replace).await, Reply::Refused);
    }
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_full_server_takes_no_new_record_but_serves_those_it_has() {
    let server = Redis::start();
    let store = open(&server.url()).await;
    let replayed = serves(&store).await;
    let [completed, renewed, released, taken, held] = [(); 5].map(|()| new_id());
    each(&store, &[completed, renewed, released, taken, held], claim()).await;
    let version = found(one(&store, taken, Action::Read).await).version();
    order(&server, &["CONFIG", "SET", "maxmemory", "1"]);
    order(&server, &["SCRIPT", "FLUSH"]);

    let ops = [
        (completed, complete()),
        (renewed, Action::Update(running())),
        (released, Action::Release(OWNER)),
        (taken, Action::TakeOver(version, Write { owner: Owner::random(), ..running() })),
        (new_id(), claim()),
        (replayed, claim()),
        (held, claim()),
    ];
    let replies = store.apply(&ops.map(|(id, action)| Op { id, action })).await.unwrap();
    assert_eq!(replies[..4], [const { Reply::Applied }; 4]);
    assert_eq!(replies[4], Reply::Full);
    assert_eq!(found(replies[5].clone()).result, done().result);
    assert_eq!(found(replies[6].clone()).result, None);
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn claims_and_replays_stay_out_of_lua_and_a_batch_of_completions_is_one_call() {
    let server = Redis::start();
    let store = open(&server.url()).await;
    serves(&store).await;
    order(&server, &["CONFIG", "RESETSTAT"]);
    let ids: Vec<_> = (0..100).map(|_| new_id()).collect();
    for action in [claim(), complete(), claim()] {
        each(&store, &ids, action).await;
    }
    let stats = server.cli(&["INFO", "commandstats"]);
    assert_has(&stats, &["cmdstat_evalsha:calls=1,", "cmdstat_mget:calls=1,", "cmdstat_set:calls=300,"]);
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_batch_may_be_larger_than_one_script_call() {
    let store = open(&Redis::shared().url()).await;
    let ids: Vec<_> = (0..9000).map(|_| new_id()).collect();
    for action in [claim(), Action::Release(OWNER)] {
        assert_eq!(each(&store, &ids, action).await, vec![Reply::Applied; ids.len()]);
    }
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_takeover_compares_the_lease_to_the_millisecond_also_for_the_max_retention() {
    let (store, id) = (open(&Redis::shared().url()).await, new_id());
    one(&store, id, Action::Claim(Write { lease: Duration::ZERO, keep: Duration::MAX, ..running() })).await;
    let record = found(one(&store, id, Action::Read).await);
    assert!(record.lapsed());
    for (off, reply) in [(-1, Reply::Refused), (1, Reply::Refused), (0, Reply::Applied)] {
        let mut version = record.version();
        version.lease_until.0 += off;
        assert_eq!(one(&store, id, Action::TakeOver(version, running())).await, reply);
    }
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_page_keeps_near_its_limit_however_many_keys_the_server_gives() {
    let server = Redis::start();
    let store = open(&server.url()).await;
    let ids: Vec<_> = (0..50).map(|_| new_id()).collect();
    each(&store, &ids, Action::Claim(Write { lease: Duration::ZERO, ..running() })).await;
    let scan = Scan { lapsed_only: true, limit: 3, ..Scan::default() };
    assert_eq!(store.scan(&scan).await.unwrap().records.len(), 6);
    assert_eq!(list(&store, scan.clone()).await.len(), ids.len());
    store.scan(&Scan { cursor: Some(b"foreign".to_vec()), ..scan }).await.unwrap_err();
}
