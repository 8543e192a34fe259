//! The response cache.

use std::sync::Arc;
use std::time::Duration;

use onceward::store::{BoxFuture, Bytes, Cache, MemoryCache, MemoryStore, RecordId, StoreError};
use onceward::{Engine, Error, Policy, Refusal};
use onceward_testkit::Fault;
use parking_lot::Mutex;

use crate::support::*;

#[derive(Clone, Copy, Debug)]
pub(crate) enum Flaw {
    Fails,
    Hangs,
    Panics,
    FlipsABit,
    Truncates,
    /// It gives the last copy that it was given, for any key and for ever.
    KeepsTheLastCopy,
}

pub(crate) struct Flawed(Flaw, pub(crate) Mutex<Option<Bytes>>);

impl Flawed {
    pub(crate) fn new(flaw: Flaw) -> Self {
        Self(flaw, Mutex::default())
    }

    fn answer<T: Send + 'static>(&self, answer: T) -> BoxFuture<'_, Result<T, StoreError>> {
        match self.0 {
            Flaw::Fails => Box::pin(async { Err(StoreError::uncertain("down")) }),
            Flaw::Hangs => Box::pin(std::future::pending()),
            Flaw::Panics => panic!("a bug"),
            _ => Box::pin(async { Ok(answer) }),
        }
    }
}

impl Cache for Flawed {
    fn get(&self, _: RecordId) -> BoxFuture<'_, Result<Option<Bytes>, StoreError>> {
        self.answer(self.1.lock().clone())
    }

    fn put(&self, _: RecordId, copy: Bytes, _: Duration) -> BoxFuture<'_, Result<(), StoreError>> {
        let mut copy = Vec::from(copy);
        match self.0 {
            Flaw::FlipsABit => *copy.last_mut().unwrap() ^= 1,
            Flaw::Truncates => copy.truncate(5),
            _ => {}
        }
        *self.1.lock() = Some(copy.into());
        self.answer(())
    }

    fn remove(&self, _: RecordId) -> BoxFuture<'_, Result<(), StoreError>> {
        self.answer(())
    }

    fn is_shared(&self) -> bool {
        true
    }
}

fn cached() -> Rig {
    Rig::with(|engine| engine.cache(MemoryCache::default()))
}

#[tokio::test(start_paused = true)]
async fn a_completion_and_a_replay_each_fill_the_cache() {
    let rig = cached();
    ends(&rig.pay(), "mine", Ok(1)).await.unwrap();
    ends(&rig.peer().pay(), "theirs", Ok(2)).await.unwrap();
    retry(&rig.pay(), "theirs").await.unwrap();
    rig.faults.down();
    assert_is!((retry(&rig.pay(), "mine").await, retry(&rig.pay(), "theirs").await), (Ok(1), Ok(2)));
    let uncached = rig.pay_with(Policy::new().use_cache(false));
    assert_is!(retry(&uncached, "mine").await, Err(Error::NotRun(Refusal::Store(_))));
}

#[tokio::test(start_paused = true)]
async fn only_what_the_store_has_committed_as_done_is_copied() {
    let cache = Arc::new(Flawed::new(Flaw::KeepsTheLastCopy));
    let rig = Rig::with(|engine| engine.namespace("shop").cache(cache.clone()));
    make_unknown(&rig.pay(), "unknown").await;
    retry(&rig.pay(), "unknown").await.unwrap_err();
    let fails_late = async |attempt: onceward::Attempt| {
        attempt.step("first", async |_| Ok::<_, ()>(1)).await.unwrap();
        Err::<u32, _>(())
    };
    rig.pay().call("failed").run(fails_late).await.unwrap_err();
    rig.faults.decide(|ops| if ops.iter().any(is_completion) { Fault::Refuse } else { Fault::Pass });
    ends(&rig.pay(), "k", Ok(1)).await.unwrap();
    assert_is!(retry(&rig.pay(), "k").await, Err(Error::NotRun(Refusal::InProgress)));
    assert_eq!(*cache.1.lock(), None);
    rig.faults.heal();
    sleep(SECOND * 2).await;
    assert!(cache.1.lock().is_some());
}

#[tokio::test(start_paused = true)]
async fn a_copy_goes_through_the_same_checks() {
    let pay = cached().pay();
    ends(&pay, "k", Ok(1)).await.unwrap();
    let other = pay.call("k").arguments("other").run(async |_| Ok::<u32, ()>(2)).await;
    assert_is!(other, Err(Error::NotRun(Refusal::RequestMismatch)));
    let none = onceward::Fingerprint::none();
    let stranger =
        onceward::raw::Request { compare: &Caller(b"bob"), ..onceward::raw::Request::new("k", &none) };
    assert_is!(pay.begin(&stranger).await.err(), Some(Error::NotRun(Refusal::CallerMismatch)));
}

#[tokio::test(start_paused = true)]
async fn a_copy_in_memory_lives_a_minute_at_most() {
    let rig = cached();
    ends(&rig.pay(), "k", Ok(1)).await.unwrap();
    rig.faults.down();
    sleep(SECOND * 59).await;
    assert_is!(retry(&rig.pay(), "k").await, Ok(1));
    sleep(SECOND).await;
    assert_is!(retry(&rig.pay(), "k").await, Err(Error::NotRun(Refusal::Store(_))));
}

#[tokio::test(start_paused = true)]
async fn a_broken_cache_costs_speed_and_nothing_else() {
    use Flaw::*;
    for flaw in [Fails, Hangs, Panics, FlipsABit, Truncates, KeepsTheLastCopy] {
        let rig = Rig::with(|engine| engine.namespace("shop").cache(Flawed::new(flaw)));
        let (pay, start) = (rig.pay_with(Policy::new().ttl(SECOND * 10)), Instant::now());
        let slow = Holder::start(&pay, "slow").await;
        for key in 0..20 {
            assert_eq!(ends(&pay, &key.to_string(), Ok(key)).await.unwrap(), key, "{flaw:?}");
            assert_eq!(retry(&pay, &key.to_string()).await.unwrap(), key, "{flaw:?}");
        }
        assert!(start.elapsed() <= MS * 100, "{flaw:?}");
        sleep(SECOND * 2).await;
        slow.end(Ok(1)).await.unwrap();
        sleep(SECOND * 10).await;
        assert_eq!(ends(&pay, "slow", Ok(2)).await.unwrap(), 2, "{flaw:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn forgetting_a_key_drops_its_copy() {
    let rig = cached();
    ends(&rig.pay(), "k", Ok(1)).await.unwrap();
    rig.engine.admin().forget(&rig.info("k").await).await.unwrap();
    assert_is!(ends(&rig.pay(), "k", Ok(2)).await, Ok(2));
}

#[test]
fn a_shared_cache_needs_a_namespace() {
    let error = Engine::builder(MemoryStore::new()).cache(Flawed::new(Flaw::Fails)).build().unwrap_err();
    assert!(error.to_string().contains("namespace"), "{error}");
}

#[tokio::test]
async fn the_memory_cache_is_bounded_in_entries_and_bytes() {
    for url in ["memory://?max_entries=2", "memory://?max_bytes=25"] {
        let cache = MemoryCache::from_url(url).unwrap();
        let mut kept = Vec::new();
        for number in 0..4 {
            cache.put(RecordId([number; 32]), vec![0; 10].into(), DAY).await.unwrap();
        }
        for number in 0..4 {
            kept.push(cache.get(RecordId([number; 32])).await.unwrap().is_some());
        }
        assert_eq!(kept, [false, false, true, true], "{url}");
    }
}
