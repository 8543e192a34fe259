//! The settings in force, after the layers are merged.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::{BodyStrategy, Code, Dialect, EmptyBody, KeyFormat, OnConflict, OnError, OnUnknown, StatusTable};
use crate::fingerprint::Selection;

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
    /// `key.header` or `key.field`.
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
    /// `scope`.
    pub scope: Option<ScopeSource>,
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
    /// In this header.
    Header(String),
    /// At this dotted path in the body.
    Field(String),
}

/// Who names a request's caller.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum ScopeSource {
    /// This trusted header.
    Header(String),
    /// The application, when asked at this URL.
    AuthUrl(String),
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
}
