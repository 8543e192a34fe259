use std::sync::Arc;
use std::time::Duration;

use onceward::store::StoreErrorKind::{NotApplied, Uncertain};
use onceward::store::{Action, MemoryStore, Op, Owner, RecordId, Reply, Store, Write};
use onceward_testkit::{Fault, FaultyStore};
use tokio::time::{sleep, timeout};

const SECOND: Duration = Duration::from_secs(1);

fn claim(id: u8) -> Op {
    let write =
        Write { owner: Owner::random(), head: "".into(), result: None, lease: 600 * SECOND, keep: SECOND };
    Op { id: RecordId([id; 32]), action: Action::Claim(write) }
}

#[tokio::test(start_paused = true)]
async fn each_fault_answers_and_writes_as_it_says() {
    // The answer within two seconds, and whether the record is there then and a minute later.
    for (fault, answer, written) in [
        (Fault::Pass, Some(Ok(vec![Reply::Applied])), [true, true]),
        (Fault::Refuse, Some(Err(NotApplied)), [false, false]),
        (Fault::LoseRequest, Some(Err(Uncertain)), [false, false]),
        (Fault::LoseReply, Some(Err(Uncertain)), [true, true]),
        (Fault::Hang, None, [false, false]),
        (Fault::Delay(SECOND), Some(Ok(vec![Reply::Applied])), [true, true]),
        (Fault::Delay(3 * SECOND), None, [false, false]),
        (Fault::DelayReply(3 * SECOND), None, [true, true]),
        (Fault::ApplyLate(3 * SECOND), Some(Err(Uncertain)), [false, true]),
    ] {
        let memory = Arc::new(MemoryStore::new());
        let is_written = || memory.apply_now(&Op { action: Action::Read, ..claim(1) }) != Some(Reply::Absent);
        let store = FaultyStore::new(memory.clone());
        store.faults().decide(move |_| fault);
        let got = timeout(2 * SECOND, store.apply(&[claim(1)])).await.ok();
        assert_eq!(got.map(|replies| replies.map_err(|error| error.kind())), answer, "{fault:?}");
        let at_once = is_written();
        sleep(60 * SECOND).await;
        assert_eq!([at_once, is_written()], written, "{fault:?}");
    }
}

#[tokio::test]
async fn an_outage_goes_before_a_single_fault_which_strikes_the_first_match_only() {
    let store = FaultyStore::new(MemoryStore::new());
    let faults = store.faults();
    faults.lose_next_reply_to(|op| op.id == claim(2).id);
    faults.down();
    assert!(store.apply(&[claim(2)]).await.is_err() && store.sweep(1).await.is_err());
    faults.up();
    for id in [1, 2, 2] {
        let _ = store.apply(&[claim(id)]).await;
    }
    let log: Vec<_> = faults.log().iter().map(|batch| (batch.ops[0].id.0[0], batch.fault)).collect();
    assert_eq!(log, [(2, Fault::Refuse), (1, Fault::Pass), (2, Fault::LoseReply), (2, Fault::Pass)]);
    assert_eq!(faults.count(), 4);

    faults.decide(|_| Fault::Refuse);
    faults.heal();
    assert_eq!(store.apply(&[claim(3)]).await.unwrap(), [Reply::Applied]);
}

#[test]
fn no_operation_slips_past_through_apply_now() {
    assert_eq!(FaultyStore::new(MemoryStore::new()).apply_now(&claim(1)), None);
}
