use onceward::{Engine, idempotent};

struct Client;

#[idempotent(engine = engine, name = "a", key = id)]
async fn not_serializable(engine: &Engine, id: u8, client: &Client) -> Result<(), ()> { Ok(()) }

#[idempotent(engine = engine, name = "a", key = id)]
async fn optional_key(engine: &Engine, id: Option<u8>) -> Result<(), ()> { Ok(()) }

#[idempotent(engine = id, name = "a", key = id)]
async fn no_engine(id: u8) -> Result<(), ()> { Ok(()) }

fn main() {}
