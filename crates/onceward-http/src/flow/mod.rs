//! Takes a request through the engine. Start at `serve.rs`.

mod attempt;
mod keyed;
mod leased;
mod serve;
mod transactional;
mod tx;

pub use self::attempt::Attempt;
pub(crate) use self::leased::serve_leased;
pub(crate) use self::serve::{Answer, Flow};
pub use self::tx::Tx;
pub(crate) use self::tx::TxFlow;
