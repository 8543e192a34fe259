//! The entry points for functions, steps, events and operators.

pub mod admin;
mod call;
mod codec;
mod failure;
mod inbox;
#[doc(hidden)]
pub mod macro_support;
#[cfg(feature = "metrics")]
pub mod metrics;
pub mod raw;
mod results;
mod step;

pub use self::call::Call;
pub use self::codec::{Codec, Json};
pub use self::failure::{Failure, Released, SerdeFailure};
pub use self::inbox::{Handled, Inbox};
pub use self::step::{Step, StepCall};
