//! Finds what the engine needs in a request: its key, its caller, its fingerprint and its key space.

pub(crate) mod fingerprint;
pub(crate) mod format1;
pub(crate) mod key;
mod placement;
mod reader;
pub(crate) mod scope;

pub(crate) use self::placement::{Placement, candidates, unknown_scope};
pub(crate) use self::reader::{BodyReader, BufferedBody};
pub(crate) use self::scope::Rejection;
