//! Plain HTTP.

mod dialect;
mod key_field;
mod plain;
mod replay;

pub(crate) use self::plain::Http;
