use onceward::{Engine, idempotent};

#[idempotent(name = "a", key = id)]
async fn no_engine(id: u8) -> Result<u8, ()> { Ok(id) }

#[idempotent(engine = e, key = id)]
async fn no_name(e: &Engine, id: u8) -> Result<u8, ()> { todo!("{e:?} {id}") }

#[idempotent(engine = ENGINE, name = "a")]
async fn no_key() -> Result<(), ()> { Ok(()) }

#[idempotent(name = " ")]
async fn empty_name() {}

#[idempotent(key = 1, key = 2)]
async fn twice() {}

#[idempotent(tll = "1h")]
async fn misspelt() {}

#[idempotent(ttl = "10 parsecs")]
async fn no_time() {}

#[idempotent(ttl = "1 month")]
async fn no_fixed_time() {}

#[idempotent(ttl = 600)]
async fn no_unit() {}

#[idempotent(lease = "1ms")]
async fn short_lease() {}

#[idempotent(on_conflict = "block")]
async fn no_choice() {}

#[idempotent(wait_multiplier = 0.5)]
async fn shrinking_wait() {}

#[idempotent(fingerprint_exclude = ["meta..id"])]
async fn no_path() {}

#[idempotent(fingerprint_include = ["a"], fingerprint_exclude = ["b"])]
async fn contradiction() {}

fn main() {}
