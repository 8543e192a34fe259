//! The settings in force, after the layers are merged.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::{Deserialize, Deserializer, Serialize};

use super::statuses::{Code, StatusTable};
use super::values::{BodyStrategy, Dialect, EmptyBody, KeyFormat, OnConflict, OnError, OnUnknown, OneOrMany};
use crate::format::fingerprint::Selection;

/// The settings of one operation or route. [`Policy`](super::Policy) describes each.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Settings {
    /// `enabled`.
    pub enabled: bool,
    /// `ttl`.
    pub ttl: Duration,
    /// `lease`.
    pub lease: Duration,
    /// `timeout`.
    pub timeout: Duration,
    /// `on_conflict`.
    pub on_conflict: OnConflict,
    /// `on_error`.
    pub on_error: OnError,
    /// `on_unknown`.
    pub on_unknown: OnUnknown,
    /// `keep` and `unknown`.
    pub status_table: StatusTable,
    /// `dialect`.
    pub dialect: Dialect,
    /// `use_cache`.
    pub use_cache: bool,
    /// `store_body`.
    pub store_body: bool,
    /// `key.header`, `key.query` or `key.field`.
    pub key_source: KeySource,
    /// `key.required`, if any layer sets it. Its default depends on the entry point.
    pub key_required: Option<bool>,
    /// `key.format`.
    pub key_format: KeyFormat,
    /// `wait`.
    pub wait: WaitSettings,
    /// `fingerprint`.
    pub fingerprint: FingerprintSettings,
    /// `limits.request`.
    pub request_limit: usize,
    /// `limits.response`.
    pub response_limit: usize,
    /// `operation`.
    pub operation: Option<String>,
    /// `scope`.
    pub scope: Option<ScopeSource>,
    /// `previous_scope`.
    pub previous_scope: Option<ScopeSource>,
    /// `ignore_headers`.
    pub ignore_headers: Vec<String>,
    /// `ignore_cookies`.
    pub ignore_cookies: Vec<String>,
    /// `credentials`.
    pub credentials: Option<Credentials>,
    /// `recover_url`.
    pub recover_url: Option<String>,
    /// `recover_timeout`.
    pub recover_timeout: Duration,
    /// `statuses`.
    pub statuses: BTreeMap<Code, u16>,
}

impl Settings {
    /// The least time that an unknown key is kept: long enough for an operator to come back from a holiday.
    pub const UNKNOWN_RETENTION: Duration = Duration::from_secs(7 * 24 * 3600);

    /// How long a record with no result is kept after its lease.
    pub(crate) fn unknown_ttl(&self) -> Duration {
        self.ttl.max(Self::UNKNOWN_RETENTION)
    }
}

/// Where a request's key is.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum KeySource {
    /// In any of these headers.
    Header(Vec<String>),
    /// In this field of the query.
    Query(String),
    /// At these dotted paths in the body, which together make it.
    Field(Vec<String>),
}

/// Who names a request's caller.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum ScopeSource {
    /// This trusted header.
    Header(String),
    /// The application, when asked at this URL.
    AuthUrl(String),
    /// Claims of a verified bearer token.
    Jwt(Jwt),
}

/// How a bearer token is verified, and which of its claims name the caller.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields, expecting = "a table with jwks_url, issuer and audience")]
#[non_exhaustive]
pub struct Jwt {
    /// Where the issuer publishes its keys.
    pub jwks_url: String,
    /// The token's `iss` must be this. There is only one, since another may give the same names to other callers.
    pub issuer: String,
    /// The token's `aud` must hold one of these. If there are none, it must have no `aud`.
    #[serde(deserialize_with = "names")]
    pub audience: Vec<String>,
    /// The claims that together name the caller. `sub` by default.
    #[serde(default = "subject", deserialize_with = "names")]
    pub claim: Vec<String>,
}

fn names<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<String>, D::Error> {
    OneOrMany::deserialize(deserializer).map(|names| names.0)
}

fn subject() -> Vec<String> {
    vec!["sub".into()]
}

/// The names of the headers and cookies that hold a caller's credentials.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Credentials {
    /// Header names, in any letter case.
    pub headers: Vec<String>,
    /// Cookie names, in any letter case.
    pub cookies: Vec<String>,
}

/// How a duplicate waits.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct WaitSettings {
    /// `wait.delay`.
    pub delay: Duration,
    /// `wait.multiplier`.
    pub multiplier: f64,
    /// `wait.max_duration`.
    pub max_duration: Duration,
    /// `wait.max_attempts`.
    pub max_attempts: Option<u32>,
}

/// How requests are compared.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct FingerprintSettings {
    /// `fingerprint.enabled`.
    pub enabled: bool,
    /// `fingerprint.body`.
    pub body: BodyStrategy,
    /// `fingerprint.empty_body`.
    pub empty_body: EmptyBody,
    /// `fingerprint.include` or `fingerprint.exclude`.
    pub selection: Selection,
    /// `fingerprint.headers`.
    pub headers: Vec<String>,
}
