//! The rules of HTTP, each proved on axum and on actix-web.

mod answers;
mod bounds;
mod callers;
mod fingerprints;
mod keys;
mod lifecycle;
mod outcomes;
mod streams;
mod timeouts;
