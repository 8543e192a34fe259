//! Overload, drain, threads and runtimes.

use std::sync::Arc;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::SeqCst;

use futures_util::future::join_all;
use onceward::admin::KeyState;
use onceward::store::MemoryStore;
use onceward::{Engine, Error, Fingerprint, Policy, Recovery, Refusal};
use onceward_testkit::FaultyStore;

use crate::support::*;

#[tokio::test(start_paused = true)]
async fn work_beyond_the_bound_is_refused_until_there_is_room() {
    let pay = Rig::with(|engine| engine.max_in_flight(2)).pay();
    let (first, _second) = (Holder::start(&pay, "1").await, Holder::start(&pay, "2").await);
    assert_is!(retry(&pay, "3").await, Err(Error::NotRun(Refusal::Overloaded(_))));
    first.end(Ok(1)).await.unwrap();
    assert_eq!(ends(&pay, "3", Ok(3)).await.unwrap(), 3);
}

#[tokio::test(start_paused = true)]
async fn drain_refuses_new_calls_and_waits_until_work_is_recorded() {
    let rig = Rig::new();
    let (holder, engine) = (Holder::start(&rig.pay(), "k").await, rig.engine.clone());
    let drain = tokio::spawn(async move { engine.drain(LEASE).await });
    sleep(MS).await;
    assert_is!(retry(&rig.pay(), "new").await, Err(Error::NotRun(Refusal::Overloaded(_))));
    rig.faults.down();
    holder.end(Ok(1)).await.unwrap();
    assert!(!drain.is_finished());
    rig.faults.up();
    assert!(drain.await.unwrap());
    assert_eq!(rig.state("k").await, Some(KeyState::Done));
}

#[tokio::test(start_paused = true)]
async fn a_drain_that_runs_out_makes_its_keys_unknown_and_still_takes_their_results() {
    let rig = Rig::new();
    let holder = Holder::start(&rig.pay(), "k").await;
    assert!(!rig.engine.drain(SECOND).await);
    assert_eq!(rig.state("k").await, Some(KeyState::Unknown));
    holder.end(Ok(1)).await.unwrap();
    assert_eq!(retry(&rig.peer().pay(), "k").await.unwrap(), 1);
}

#[tokio::test(start_paused = true)]
async fn a_dropped_engine_lets_go_of_its_store() {
    let store = Arc::new(MemoryStore::new());
    let engine = Engine::new(FaultyStore::new(store.clone()));
    engine.run("k", Fingerprint::none(), |_| async { Ok::<_, ()>(1) }).await.unwrap();
    drop(engine);
    sleep(MS).await;
    assert_eq!(Arc::strong_count(&store), 1);
}

#[test]
fn an_engine_is_built_outside_a_runtime_and_outlives_one() {
    let engine = Engine::new(FaultyStore::new(MemoryStore::new()));
    let pay = engine.operation("pay", Policy::new()).unwrap();
    for key in ["first", "second"] {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_time().build().unwrap();
        assert_eq!(runtime.block_on(ends(&pay, key, Ok(1))).unwrap(), 1);
    }
    assert!(engine.is_idle());
}

#[tokio::test(flavor = "multi_thread", worker_threads = 4)]
async fn racers_on_many_threads_run_each_key_once() {
    for engine in [Engine::new(MemoryStore::new()), Engine::new(FaultyStore::new(MemoryStore::new()))] {
        let (pay, runs) = (engine.operation("pay", waits()).unwrap(), Arc::new(AtomicU32::new(0)));
        let racers = (0..1000).map(|racer| {
            let (pay, runs) = (pay.clone(), runs.clone());
            let work = |_| async move {
                tokio::task::yield_now().await;
                Ok::<_, ()>(runs.fetch_add(1, SeqCst))
            };
            tokio::spawn(async move { pay.call(&(racer / 20).to_string()).run(work).await.unwrap() })
        });
        let results = Vec::from_iter(join_all(racers).await.into_iter().map(Result::unwrap));
        assert!(results.chunks(20).all(|of_key| of_key == [of_key[0]; 20]));
        assert_eq!((runs.load(SeqCst), engine.in_flight()), (50, 0));
    }
}

#[tokio::test]
async fn every_leased_call_can_be_spawned_with_borrowed_arguments() {
    let (engine, name) = (Engine::new(MemoryStore::new()), String::from("name"));
    let task = tokio::spawn(async move {
        let (name, pay) = (name.as_str(), engine.operation("pay", Policy::new()).unwrap());
        let hook = |_| async move { Ok(Recovery::Done(name.len())) };
        let length = async || Ok::<_, Bank>(name.len());
        let call = pay.call(name).scope(name).arguments(name).compare(|a, b| a == b).recover(hook);
        let steps = call.run(|attempt| async move {
            let first = attempt.step(name, |_| length()).await?;
            attempt.prepare_step("second").recover(hook).run(|_| length()).await.map(|second| first + second)
        });
        let total = steps.await.unwrap() + engine.run(name, Fingerprint::none(), |_| length()).await.unwrap();
        let handled =
            engine.inbox(name, Policy::new()).unwrap().handle_at_least_once(name, |_| length()).await;
        let keys = engine.admin().find(name).await.unwrap();
        engine.admin().forget(&keys[0]).await.unwrap();
        (total, handled.should_ack(), keys.len(), engine.drain(SECOND).await)
    });
    assert_eq!(task.await.unwrap(), (12, true, 3, true));
}

#[tokio::test(start_paused = true)]
async fn running_work_can_still_make_nested_calls_during_a_drain() {
    let rig = Rig::new();
    let pay = rig.pay();
    let outer = pay.call("outer").run(|_| async {
        sleep(SECOND).await;
        ends(&pay, "inner", Ok(7)).await
    });
    let drain = async {
        sleep(MS).await;
        rig.engine.drain(LEASE).await
    };
    assert_is!(tokio::join!(outer, drain), (Ok(7), true));
}
