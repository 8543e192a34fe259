//! The call site's settings, over those of whichever engine it is called with.

use std::sync::Arc;
use std::time::Duration;

use onceward::policy::{KeyFormat, Span};
use onceward::store::MemoryStore;
use onceward::{Clock, Engine, Error, Policies, Policy, Refusal, Timestamp, idempotent};

use crate::Shop;

impl Shop {
    #[idempotent(engine = self.engine, name = "profiled", key = key, profile = "payments")]
    async fn profiled(&self, key: &str) -> Result<u32, ()> {
        Ok(self.count())
    }

    #[idempotent(
        engine = self.engine, name = "slow", key = 1, on_conflict = "wait", on_unknown = "hold", lease = "1 min",
        use_cache = false, store_body = true, key_format = "any", recover_timeout = "PT5S", wait_delay = "1ms",
        wait_multiplier = 2, wait_max_duration = "forever", wait_max_attempts = 1000, fingerprint_exclude = [],
    )]
    async fn slow(&self) -> Result<u32, ()> {
        tokio::time::sleep(Duration::from_millis(20)).await;
        Ok(self.count())
    }
}

fn shop_with(payments: Policy) -> Shop {
    let policies = Policies::new().profile("payments", payments);
    Shop::on(Engine::builder(MemoryStore::new()).policies(policies).build().unwrap())
}

#[tokio::test]
async fn one_site_takes_each_engines_own_profile() {
    for _ in 0..3 {
        let (strict, lax) = (shop_with(Policy::new().key_format(KeyFormat::Uuid)), shop_with(Policy::new()));
        assert!(matches!(strict.profiled("k").await, Err(Error::NotRun(Refusal::InvalidKey(_)))));
        assert_eq!(lax.profiled("k").await.unwrap(), 1);
    }
}

#[tokio::test]
async fn an_unknown_profile_refuses_the_call_and_names_the_site() {
    let refusal = Shop::new().profiled("k").await;
    let Err(Error::NotRun(Refusal::Invalid(problem))) = refusal else { panic!("{refusal:?}") };
    assert!(problem.starts_with("operation \"profiled\": there is no profile \"payments\""), "{problem}");
}

#[tokio::test]
async fn duplicates_wait_where_the_site_says_so() {
    let shop = Shop::new();
    let (first, second) = tokio::join!(shop.slow(), shop.slow());
    assert_eq!((first.unwrap(), second.unwrap()), (1, 1));
}

#[tokio::test]
async fn a_site_does_not_keep_its_engine_alive() {
    let store = Arc::new(MemoryStore::new());
    Shop::on(Engine::new(store.clone())).slow().await.unwrap();
    let freed = async {
        while Arc::strong_count(&store) > 1 {
            tokio::time::sleep(Duration::from_millis(5)).await;
        }
    };
    tokio::time::timeout(Duration::from_secs(60), freed).await.unwrap();
}

#[tokio::test]
async fn lengths_of_time_mean_what_they_do_in_a_file() {
    struct Stopped;
    impl Clock for Stopped {
        fn now(&self) -> Timestamp {
            Timestamp(0)
        }
    }
    macro_rules! check {
        ($($ttl:literal),*) => {$({
            #[idempotent(engine = engine, name = "timed", key = "k", ttl = $ttl)]
            async fn timed(engine: &Engine) -> Result<(), ()> {
                Ok(())
            }
            let engine = Engine::new(MemoryStore::new().with_clock(Stopped));
            timed(&engine).await.unwrap();
            let expiry = engine.admin().find("k").await.unwrap()[0].expires_at;
            assert_eq!(expiry.since(Timestamp(0)), $ttl.parse::<Span>().unwrap().0, $ttl);
        })*};
    }
    check!("10m", " 1H 30M ", "1.5s", "250ms", "7 days", "2w", "PT5M", "forever", "For ever");
}
