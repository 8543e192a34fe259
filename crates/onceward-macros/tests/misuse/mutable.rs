#![allow(unused_variables, unused_parens)]
use std::pin::Pin;

use onceward::{Engine, idempotent};

#[idempotent(engine = e, name = "a", key = 1)]
async fn plain(e: &Engine, cart: &mut Vec<u8>) -> Result<(), ()> { Ok(()) }

#[idempotent(engine = e, name = "a", key = 1, fingerprint = 1)]
async fn with_a_fingerprint(e: &Engine, cart: &mut [u8]) -> Result<(), ()> { Ok(()) }

#[idempotent(engine = e, name = "a", key = 1)]
async fn optional(e: &Engine, cart: Option<(&mut u8)>) -> Result<(), ()> { Ok(()) }

#[idempotent(engine = e, name = "a", key = 1)]
async fn pinned(e: &Engine, cart: Pin<&mut u8>) -> Result<(), ()> { Ok(()) }

#[idempotent(engine = e, name = "a", key = 1)]
async fn in_a_slice(e: &Engine, carts: Box<[(u8, [&mut u8; 2])]>) -> Result<(), ()> { Ok(()) }

#[idempotent(engine = e, name = "a", key = 1, fingerprint = 1, skip(a))]
async fn half_skipped(e: &Engine, (a, b): (&mut u8, &mut u8)) -> Result<(), ()> { Ok(()) }

#[idempotent(engine = e, name = "a", key = 1, fingerprint = 1)]
async fn opaque(e: &Engine, carts: impl Iterator<Item = &mut u8>) -> Result<(), ()> { Ok(()) }

#[idempotent(engine = e, name = "a", key = 1, fingerprint = 1)]
async fn bounded<'a, I: PartialEq<I> + Iterator<Item = &'a mut u8>>(e: &Engine, carts: I) -> Result<(), ()> { Ok(()) }

#[idempotent(engine = e, name = "a", key = 1, fingerprint = 1)]
async fn in_a_clause<'a, C>(e: &Engine, carts: Vec<C>) -> Result<(), ()> where C: Into<&'a mut u8> { Ok(()) }

macro_rules! generate {
    ($cart:ty) => {
        #[idempotent(engine = e, name = "a", key = 1)]
        async fn generated(e: &Engine, cart: $cart) -> Result<(), ()> { Ok(()) }
    };
}
generate!(&mut u8);

fn main() {}
