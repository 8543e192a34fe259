//! Which arguments a retry must repeat.

use std::collections::HashMap;
use std::sync::Arc;

use onceward::{Engine, Error, Policy, Refusal, idempotent};
use serde::Serialize;

use crate::Shop;

#[derive(Clone, Serialize)]
struct Order {
    id: u64,
    cents: u32,
    trace: u32,
}

const ORDER: Order = Order { id: 7, cents: 100, trace: 0 };

impl Shop {
    #[idempotent(engine = self.engine, name = "pay", key = order.id)]
    async fn pay(&self, order: Order, currency: &str) -> Result<u32, ()> {
        Ok(self.count())
    }

    #[idempotent(engine = self.engine, name = "pay", key = id)]
    async fn pay_rewritten(&self, Order { id, .. }: Order, _: String) -> Result<u32, ()> {
        Ok(self.count())
    }

    #[idempotent(engine = self.engine, name = "traced", key = order.id, fingerprint_exclude = ["trace"])]
    async fn pay_traced(&self, order: &Order) -> Result<u32, ()> {
        Ok(self.count())
    }

    #[idempotent(engine = self.engine, name = "cents", key = order.id, fingerprint = order.cents)]
    async fn pay_by_cents(&self, order: Order) -> Result<u32, ()> {
        Ok(self.count())
    }

    #[idempotent(engine = self.engine, name = "stock", key = "k")]
    async fn stock(&self, items: HashMap<String, u32>) -> Result<u32, ()> {
        Ok(self.count())
    }
}

fn is_mismatch<T>(outcome: Result<T, Error<()>>) -> bool {
    matches!(outcome, Err(Error::NotRun(Refusal::RequestMismatch)))
}

#[tokio::test]
async fn each_argument_counts() {
    let shop = Shop::new();
    shop.pay(ORDER, "EUR").await.unwrap();
    assert!(is_mismatch(shop.pay(Order { cents: 1, ..ORDER }, "EUR").await));
    assert!(is_mismatch(shop.pay(ORDER, "USD").await));
}

#[tokio::test]
async fn renaming_and_destructuring_change_nothing() {
    let shop = Shop::new();
    shop.pay(ORDER, "EUR").await.unwrap();
    assert_eq!(shop.pay_rewritten(ORDER, "EUR".into()).await.unwrap(), 1);
    assert!(is_mismatch(shop.pay_rewritten(Order { cents: 1, ..ORDER }, "EUR".into()).await));
}

#[tokio::test]
async fn a_plain_call_with_the_arguments_as_a_tuple_is_the_same_request() {
    let shop = Shop::new();
    shop.pay(ORDER, "EUR").await.unwrap();
    let operation = shop.engine.operation("pay", Policy::new()).unwrap();
    assert_eq!(
        operation.call::<u32>("7").arguments(&(ORDER, "EUR")).run(async |_| Err(())).await.unwrap(),
        1
    );
}

#[tokio::test]
async fn a_maps_order_plays_no_part() {
    let shop = Shop::new();
    for _ in 0..10 {
        assert_eq!(shop.stock((0..50).map(|n| (format!("sku-{n}"), n)).collect()).await.unwrap(), 1);
    }
}

#[tokio::test]
async fn excluded_paths_and_a_fingerprint_of_ones_own_narrow_it() {
    let (shop, retraced, cheaper) = (Shop::new(), Order { trace: 1, ..ORDER }, Order { cents: 1, ..ORDER });
    assert_eq!(shop.pay_traced(&ORDER).await.unwrap(), shop.pay_traced(&retraced).await.unwrap());
    assert!(is_mismatch(shop.pay_traced(&cheaper).await));
    assert_eq!(shop.pay_by_cents(ORDER).await.unwrap(), shop.pay_by_cents(retraced).await.unwrap());
    assert!(is_mismatch(shop.pay_by_cents(cheaper).await));
}

#[tokio::test]
async fn the_engine_and_skipped_arguments_do_not_count() {
    #[idempotent(engine = &engine, name = "skipping", key = key, skip(shop, request))]
    async fn skipping(engine: Arc<Engine>, (shop,): (&Shop,), key: char, request: u32) -> Result<u32, ()> {
        Ok(request + shop.count())
    }

    let shop = Shop::new();
    for request in [10, 20] {
        assert_eq!(skipping(Arc::new(shop.engine.clone()), (&shop,), 'k', request).await.unwrap(), 11);
    }
}

#[tokio::test]
async fn a_skipped_argument_may_be_mutable_and_a_replay_leaves_it_alone() {
    #[idempotent(engine = engine, name = "log", key = "k", skip(log))]
    async fn skipped(engine: &Engine, log: &mut Vec<u32>, cents: u32) -> Result<(), ()> {
        log.push(cents);
        Ok(())
    }

    #[idempotent(engine = engine, name = "own", key = "k", skip(log), fingerprint = cents)]
    async fn beside_a_fingerprint(engine: &Engine, log: Option<&mut Vec<u32>>, cents: u32) -> Result<(), ()> {
        log.unwrap().push(cents);
        Ok(())
    }

    let (engine, mut log) = (Shop::new().engine, Vec::new());
    for _ in 0..2 {
        skipped(&engine, &mut log, 1).await.unwrap();
        beside_a_fingerprint(&engine, Some(&mut log), 2).await.unwrap();
    }
    assert!(is_mismatch(beside_a_fingerprint(&engine, Some(&mut log), 3).await));
    assert_eq!(log, [1, 2]);
}

#[tokio::test]
async fn a_callback_that_takes_a_mutable_reference_is_no_mutable_argument() {
    #[idempotent(engine = engine, name = "edit", key = "k", fingerprint = ())]
    async fn edit<F>(engine: &Engine, a: fn(&mut u32), b: &dyn Fn(&mut u32), c: F) -> Result<u32, ()>
    where
        F: FnOnce(&mut u32),
    {
        let mut total = 0;
        a(&mut total);
        b(&mut total);
        c(&mut total);
        Ok(total)
    }

    let add = |total: &mut u32| *total += 1;
    assert_eq!(edit(&Shop::new().engine, add, &add, add).await.unwrap(), 3);
}
