//! A charge that is asked for three times and runs once: `cargo run -p onceward --example charge`.

use onceward::store::MemoryStore;
use onceward::{Attempt, BoxError, Engine, idempotent};

#[idempotent(engine = engine, name = "charge", key = order, ttl = "48h")]
async fn charge(
    engine: &Engine,
    order: u64,
    cents: u32,
    #[attempt] attempt: Attempt,
) -> std::io::Result<String> {
    println!("charging {cents} cents for order {order}");
    Ok(format!("receipt {}", attempt.downstream_key()))
}

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    // Memory forgets at a restart. A real service names a SQL or Redis store here.
    let engine = Engine::new(MemoryStore::new());
    println!("first call: {}", charge(&engine, 7, 1990).await?);
    println!("retry:      {}", charge(&engine, 7, 1990).await?);
    if let Err(refusal) = charge(&engine, 7, 5).await {
        println!("other sum:  {refusal}");
    }
    Ok(())
}
