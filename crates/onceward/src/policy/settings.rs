//! The settings in force, after the layers are merged.
#![expect(missing_docs, reason = "a field is the setting of its name, which `Policy` describes")]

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
    pub enabled: bool,
    pub ttl: Duration,
    pub lease: Duration,
    pub timeout: Duration,
    pub on_conflict: OnConflict,
    pub on_error: OnError,
    pub on_unknown: OnUnknown,
    /// `keep` and `unknown`.
    pub status_table: StatusTable,
    pub dialect: Dialect,
    pub use_cache: bool,
    pub store_body: bool,
    /// `key.header`, `key.query` or `key.field`.
    pub key_source: KeySource,
    /// `key.required`, if any layer sets it. Its default depends on the entry point.
    pub key_required: Option<bool>,
    /// `key.format`.
    pub key_format: KeyFormat,
    pub wait: WaitSettings,
    pub fingerprint: FingerprintSettings,
    /// `limits.request`.
    pub request_limit: usize,
    /// `limits.response`.
    pub response_limit: usize,
    pub operation: Option<String>,
    pub scope: Option<ScopeSource>,
    pub previous_scope: Option<ScopeSource>,
    pub ignore_headers: Vec<String>,
    pub ignore_cookies: Vec<String>,
    pub credentials: Option<Credentials>,
    pub recover_url: Option<String>,
    pub recover_timeout: Duration,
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
    pub delay: Duration,
    pub multiplier: f64,
    pub max_duration: Duration,
    pub max_attempts: Option<u32>,
}

/// How requests are compared.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct FingerprintSettings {
    pub enabled: bool,
    pub body: BodyStrategy,
    pub empty_body: EmptyBody,
    /// `fingerprint.include` or `fingerprint.exclude`.
    pub selection: Selection,
    pub headers: Vec<String>,
}
