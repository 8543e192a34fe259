//! What is settled at start-up: the routes, their patterns, their rules for headers, and their key spaces.

mod binding;
mod config;
mod hooks;
pub(crate) mod key_space;
mod patterns;

pub use self::binding::built_in_names;
pub(crate) use self::binding::{Binding, Difference, HeaderRules, Verbatim, digest};
pub(crate) use self::config::{KeyFrom, Route, ScopeFrom};
pub(crate) use self::hooks::{AuthHook, Canonicalizer, KeyHook, RecoverHook, RecoverUrlHook, ScopeHook};
pub use self::hooks::{Caller, Recipe, RecoveryRequest};
pub(crate) use self::key_space::{KeySpaces, OtherTable, ScopeKind, Space, Table, source_tag};
pub use self::patterns::RoutePatterns;
