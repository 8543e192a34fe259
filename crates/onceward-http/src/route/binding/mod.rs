//! A binding ties a record to its request beside the fingerprint, by a salted digest of each header and cookie.

mod difference;
mod digests;
mod names;
mod rules;
mod values;

pub(crate) use self::difference::Difference;
pub(crate) use self::digests::{Binding, SourceTag, Verbatim, digest};
pub use self::names::built_in_names;
pub(crate) use self::rules::HeaderRules;
