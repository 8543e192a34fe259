#![allow(unused_variables)]
use onceward::{Attempt, Engine, idempotent};

#[idempotent(engine = e, name = "a", key = 1)]
struct NoFunction;

#[idempotent(engine = e, name = "a", key = 1)]
fn not_async(e: &Engine) -> Result<(), ()> { Ok(()) }

#[idempotent(engine = e, name = "a", key = 1)]
async fn no_result(e: &Engine) {}

#[idempotent(engine = e, name = "a", key = 1, skip(cleint))]
async fn no_such_argument(e: &Engine, client: u8) -> Result<(), ()> { Ok(()) }

#[idempotent(engine = e, name = "a", key = 1, skip(trace))]
async fn half_skipped(e: &Engine, (cents, trace): (u8, u8)) -> Result<(), ()> { Ok(()) }

#[idempotent(engine = e, name = "a", key = 1)]
async fn two_attempts(e: &Engine, #[attempt] a: Attempt, #[attempt] b: Attempt) -> Result<(), ()> { Ok(()) }

#[idempotent(engine = e, name = "a", key = 1, database = pool)]
async fn no_connection(e: &Engine) -> Result<(), ()> { Ok(()) }

#[idempotent(engine = e, name = "a", key = 1)]
async fn owned_connection(e: &Engine, #[transaction] db: String) -> Result<(), ()> { Ok(()) }

#[idempotent(engine = e, name = "a", key = 1, resumable)]
async fn resumable_transaction(e: &Engine, #[transaction] db: &mut String) -> Result<(), ()> { Ok(()) }

fn main() {}
