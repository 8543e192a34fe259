//! The rules of HTTP, each proved on axum and on actix-web.

mod answers;
mod bounds;
mod callers;
pub(crate) mod compression;
mod fingerprints;
mod key_sources;
mod key_spaces;
mod keys;
mod lifecycle;
mod outcomes;
mod paths;
mod streams;
mod timeouts;
