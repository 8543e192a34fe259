//! The commands for operators. `common` and `store` are what they share.

pub(crate) mod accept_loss;
pub(crate) mod check;
pub(crate) mod common;
pub(crate) mod keys;
pub(crate) mod migrate;
mod store;
pub(crate) mod sweep;
