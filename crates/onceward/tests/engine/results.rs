//! What is kept, and what an error does to its key.

use std::collections::{BTreeMap, HashMap};
use std::fmt::Debug;

use onceward::admin::KeyState;
use onceward::store::MemoryStore;
use onceward::{BoxError, Codec, Doubt, Engine, Error, Failure, Fingerprint, Policy, Released, Verdict};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::support::*;

async fn replays<T: Serialize + DeserializeOwned + Clone + PartialEq + Debug>(value: T) {
    let engine = Engine::new(MemoryStore::new());
    let first = engine.run("k", Fingerprint::none(), |_| async { Ok::<T, ()>(value.clone()) }).await;
    let second = engine.run("k", Fingerprint::none(), |_| async { Err::<T, ()>(()) }).await;
    assert_eq!((first.unwrap(), second.unwrap()), (value.clone(), value));
}

#[tokio::test]
async fn empty_and_falsy_results_are_replayed() {
    replays(()).await;
    replays(0).await;
    replays(false).await;
    replays(None::<u8>).await;
    replays(String::new()).await;
    replays(Vec::<u8>::new()).await;
}

#[tokio::test]
async fn generic_results_and_exact_numbers_are_replayed() {
    #[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
    struct Page<T>(Vec<T>, BTreeMap<u8, Option<T>>);
    replays(Page(vec![Bank::Declined(1)], BTreeMap::from([(7, None)]))).await;
    replays([0.1 + 0.2, f64::MAX, f64::MIN_POSITIVE, 5e-324, 2.225_073_858_507_201e-308]).await;
    replays((0.1f32, u64::MAX, i128::MIN, "\0é\u{1f980}".to_owned())).await;
}

#[tokio::test(start_paused = true)]
async fn a_codec_can_replace_json() {
    struct Postcard;
    impl Codec for Postcard {
        fn encode<T: Serialize>(&self, value: &T) -> Result<Vec<u8>, BoxError> {
            Ok(postcard::to_stdvec(value)?)
        }
        fn decode<T: DeserializeOwned>(&self, bytes: &[u8]) -> Result<T, BoxError> {
            Ok(postcard::from_bytes(bytes)?)
        }
    }
    let pay = Rig::new().pay();
    for value in [f64::INFINITY, 1.0] {
        let result = pay.call("float").codec(Postcard).run(|_| async { Ok::<_, ()>(value) }).await;
        assert_eq!(result.unwrap(), f64::INFINITY);
    }
    for outcome in [Ok(()), Err(())] {
        pay.call("no bytes").codec(Postcard).run(|_| async { outcome }).await.unwrap();
    }
    assert_is!(retry(&pay, "float").await, Err(Error::MayHaveRun(Doubt::Unreadable(_))));
}

#[tokio::test(start_paused = true)]
async fn an_error_releases_the_key_and_attempts_count_from_one_again() {
    let rig = Rig::new();
    assert_is!(ends(&rig.pay(), "k", Err(Bank::Unreachable)).await, Err(Error::Failed(Bank::Unreachable)));
    assert_eq!(rig.state("k").await, None);
    assert_eq!(attempt(&rig.pay(), "k").await.unwrap(), 1);
}

#[tokio::test(start_paused = true)]
async fn a_foreign_error_releases_the_key() {
    let pay = Rig::new().pay();
    let parse = |_| async { Ok::<u32, Released<std::num::ParseIntError>>("x".parse()?) };
    assert_is!(pay.call("k").run(parse).await, Err(Error::Failed(_)));
    assert_eq!(ends(&pay, "k", Ok(2)).await.unwrap(), 2);
}

#[tokio::test(start_paused = true)]
async fn a_kept_error_is_replayed() {
    let pay = Rig::new().pay();
    assert_is!(ends(&pay, "k", Err(Bank::Declined(51))).await, Err(Error::Failed(Bank::Declined(51))));
    assert_is!(retry(&pay, "k").await, Err(Error::Failed(Bank::Declined(51))));
}

#[tokio::test(start_paused = true)]
async fn an_error_can_say_that_the_outcome_is_unknown() {
    let pay = Rig::new().pay();
    let first = ends(&pay, "k", Err(Bank::TimedOut)).await;
    assert_is!(first, Err(Error::MayHaveRun(Doubt::Reported(Bank::TimedOut))));
    assert_is!(retry(&pay, "k").await, Err(Error::MayHaveRun(Doubt::Unsettled)));
}

#[tokio::test(start_paused = true)]
async fn what_cannot_be_encoded_reaches_its_caller_and_never_runs_again() {
    #[derive(Debug)]
    struct Kept;
    impl Failure for Kept {
        fn verdict(&self) -> Verdict {
            Verdict::Keep
        }
    }
    let pay = Rig::new().pay();
    let map = pay.call("value").run(|_| async { Ok::<_, ()>(HashMap::from([((1, 2), 3)])) }).await;
    assert_eq!(map.unwrap()[&(1, 2)], 3);
    assert_is!(pay.call("error").run(|_| async { Err::<u32, _>(Kept) }).await, Err(Error::Failed(Kept)));
    for key in ["value", "error"] {
        assert_is!(retry(&pay, key).await, Err(Error::MayHaveRun(Doubt::NotStored)));
    }
}

#[tokio::test(start_paused = true)]
async fn a_result_that_may_not_be_stored_leaves_a_record_that_it_ran() {
    for policy in [Policy::new().limits_response(3usize), Policy::new().store_body(false)] {
        let rig = Rig::new();
        assert_eq!(ends(&rig.pay_with(policy), "k", Ok(1234)).await.unwrap(), 1234);
        assert_is!(retry(&rig.pay(), "k").await, Err(Error::MayHaveRun(Doubt::NotStored)));
        assert_eq!(rig.state("k").await, Some(KeyState::Done));
    }
}

#[tokio::test(start_paused = true)]
async fn a_result_of_another_type_is_an_error_that_does_not_show_it() {
    let pay = Rig::new().pay();
    pay.call("k").run(|_| async { Ok::<_, ()>("secret".to_owned()) }).await.unwrap();
    assert_is!(retry(&pay, "k").await, Err(Error::MayHaveRun(Doubt::Unreadable(why))) if !why.contains("secret"));
}

#[tokio::test(start_paused = true)]
async fn a_disabled_operation_always_runs_and_touches_no_store() {
    let rig = Rig::new();
    for value in [1, 2] {
        assert_eq!(ends(&rig.pay_with(Policy::new().enabled(false)), "k", Ok(value)).await.unwrap(), value);
    }
    assert_eq!(rig.faults.count(), 0);
}

#[tokio::test(start_paused = true)]
async fn a_nested_call_keeps_its_own_record() {
    let rig = Rig::new();
    let (outer, inner) = (rig.pay(), &rig.engine.operation("charge", Policy::new()).unwrap());
    let fails_late = |_| async {
        ends(inner, "k", Ok(7)).await.unwrap();
        Err::<u32, _>(Bank::Unreachable)
    };
    assert_is!(outer.call("k").run(fails_late).await, Err(Error::Failed(_)));
    let goes_on = |_| async { retry(inner, "k").await.map(|charge| charge + 1) };
    assert_eq!(outer.call("k").run(goes_on).await.unwrap(), 8);
    assert_eq!((retry(&outer, "k").await.unwrap(), retry(inner, "k").await.unwrap()), (8, 7));
}

#[tokio::test(start_paused = true)]
async fn an_unknown_nested_call_makes_its_caller_unknown() {
    let rig = Rig::new();
    let inner = rig.engine.operation("charge", Policy::new()).unwrap();
    let result = rig.pay().call("k").run(|_| ends(&inner, "i", Err(Bank::TimedOut))).await;
    assert_is!(result.map_err(Error::flatten), Err(Error::MayHaveRun(Doubt::Reported(Bank::TimedOut))));
    assert_eq!(rig.state("k").await, Some(KeyState::Unknown));
}

#[tokio::test(start_paused = true)]
async fn a_store_with_a_small_capacity_keeps_the_results_and_steps_that_fit() {
    let capacity = onceward::store::Capacity { result_bytes: 64 << 10, ..Default::default() };
    let store =
        onceward_testkit::FaultyStore::new(onceward::store::MemoryStore::new()).with_capacity(capacity);
    let (faults, pay) =
        (store.faults(), onceward::Engine::new(store).operation("pay", Policy::new()).unwrap());
    let text = |length| async move { Ok::<_, Bank>("x".repeat(length)) };
    for (key, length, is_stored) in [("fits", 50 << 10, true), ("too large", 63 << 10, false)] {
        pay.call(key).run(|_| text(length)).await.unwrap();
        assert_eq!(pay.call(key).run(|_| text(0)).await.is_ok_and(|text| text.len() == length), is_stored);
    }
    let steps = async |attempt: onceward::Attempt| {
        for name in ["a", "b", "c"] {
            attempt.step(name, |_| text(30 << 10)).await?;
        }
        Ok::<_, Error<Bank>>(())
    };
    pay.call("steps").run(steps).await.unwrap();
    let writes =
        faults.log().into_iter().flat_map(|batch| batch.ops).filter_map(|op| op.action.write().cloned());
    assert!(writes.map(|write| write.size()).max().unwrap() <= capacity.result_bytes);
}
