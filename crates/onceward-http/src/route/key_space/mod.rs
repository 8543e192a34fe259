//! A key space is an operation's name and a scope. A route's may change while its old records are still kept.

mod registry;
mod table;

pub(crate) use self::registry::{KeySpaces, MatchedRoute};
pub(crate) use self::table::{OtherTable, ScopeKind, Space, Table, source_tag};
