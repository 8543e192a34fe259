//! The bounds of the memory store.

use onceward::store::MemoryStore;
use onceward::{Engine, Error, Operation, Policy, Refusal};
use onceward_testkit::TokioClock;

use crate::support::*;

fn pay_on(url: &str) -> Operation {
    let store = MemoryStore::from_url(url).unwrap().with_clock(TokioClock::new());
    Engine::builder(store).sweeps(false).build().unwrap().operation("pay", Policy::new()).unwrap()
}

#[tokio::test(start_paused = true)]
async fn a_full_store_refuses_new_keys_and_evicts_nothing_live() {
    for url in ["memory://?max_entries=10", "memory://?max_bytes=2KiB"] {
        let (pay, mut admitted) = (pay_on(url), 0);
        while ends(&pay, &admitted.to_string(), Ok(admitted)).await.is_ok() {
            admitted += 1;
            assert!(admitted < 20);
        }
        assert!(admitted >= 10);
        assert_is!(retry(&pay, "new").await, Err(Error::NotRun(Refusal::Overloaded(_))));
        for key in 0..admitted {
            assert_eq!(retry(&pay, &key.to_string()).await.unwrap(), key);
        }
        sleep(DAY).await;
        ends(&pay, "new", Ok(1)).await.unwrap();
    }
}

#[tokio::test(start_paused = true)]
async fn an_admitted_key_keeps_its_result_and_its_space_is_free_once_it_expires() {
    let pay = pay_on("memory://?max_bytes=64KiB");
    for key in 0..100 {
        ends(&pay, &key.to_string(), Ok(key)).await.unwrap();
    }
    for outcome in [Ok("x".repeat(100_000)), Err(())] {
        assert_eq!(pay.call("large").run(async |_| outcome).await.unwrap().len(), 100_000);
    }
    sleep(DAY).await;
    ends(&pay, "new", Ok(1)).await.unwrap();
}

#[test]
fn a_bad_url_names_the_cause() {
    for (url, cause) in [
        ("memory://host", "no host"),
        ("memory://?max_entries=0", "max_entries"),
        ("memory://?max_bytes=lots", "max_bytes"),
        ("memory://?size=1", "unknown option"),
    ] {
        let error = MemoryStore::from_url(url).unwrap_err().to_string();
        assert!(error.split(';').next().unwrap().contains(cause), "{error}");
    }
}
