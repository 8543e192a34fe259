//! One layer of settings, as it is written in code or in a file.

use std::collections::BTreeMap;

use serde::{Deserialize, Deserializer};

use super::settings::{Credentials, Jwt};
use super::statuses::Code;
use super::values::{
    BodyStrategy, Dialect, EmptyBody, KeyFormat, OnConflict, OnError, OnUnknown, OneOrMany, Size, Span,
    StatusPattern,
};

/// In YAML, a section whose lines are all commented out is null.
pub(super) fn or_default<'de, T, D>(deserializer: D) -> Result<T, D::Error>
where
    T: Default + Deserialize<'de>,
    D: Deserializer<'de>,
{
    Option::deserialize(deserializer).map(Option::unwrap_or_default)
}

/// Deserializes a setting that may be left out, but not left blank: a template with a missing value leaves `ttl:`,
/// which must not mean the default. For `#[serde(default, deserialize_with)]`.
pub fn filled<'de, D: Deserializer<'de>, T: Deserialize<'de>>(value: D) -> Result<Option<T>, D::Error> {
    let blank = || serde::de::Error::custom("a setting has no value; give it one, or take its line out");
    Option::deserialize(value)?.ok_or_else(blank).map(Some)
}

macro_rules! sections {
    ($($name:ident { $($field:ident: $kind:ty),* })*) => {$(
        #[derive(Clone, Debug, Default, PartialEq, Deserialize)]
        #[serde(deny_unknown_fields, expecting = "a table of settings")]
        pub(super) struct $name { $(#[serde(default, deserialize_with = "filled")] pub(super) $field: Option<$kind>,)* }
    )*};
}

sections! {
    Key { header: OneOrMany, field: OneOrMany, query: String, required: bool, format: KeyFormat }
    Wait { delay: Span, multiplier: f64, max_duration: Span, max_attempts: u32 }
    Fingerprint {
        enabled: bool, body: BodyStrategy, empty_body: EmptyBody, include: Vec<String>, exclude: Vec<String>,
        headers: OneOrMany
    }
    Limits { request: Size, response: Size }
    Scope { header: String, auth_url: String, jwt: Jwt }
}

/// Declares the settings once for all three types. `serde(flatten)` would lose unknown names and line numbers.
macro_rules! policy_and_route {
    ($($field:ident: $kind:ty = $read:literal,)*) => {
        /// One layer of settings. What it leaves unset comes from the layer below.
        ///
        /// Each method sets the setting of the same name in a file: `key_header` is `key.header`.
        #[derive(Clone, Debug, Default, PartialEq, Deserialize)]
        #[serde(from = "Option<WrittenPolicy>")]
        pub struct Policy { $(pub(super) $field: $kind,)* }

        #[derive(Deserialize)]
        #[serde(deny_unknown_fields, expecting = "a table of settings")]
        struct WrittenPolicy { $(#[serde(default, deserialize_with = $read)] $field: $kind,)* }

        impl From<Option<WrittenPolicy>> for Policy {
            fn from(written: Option<WrittenPolicy>) -> Self {
                written.map(|written| Self { $($field: written.$field,)* }).unwrap_or_default()
            }
        }

        #[derive(Deserialize)]
        #[serde(deny_unknown_fields, expecting = "a route: a path and its settings")]
        struct WrittenRoute { path: String, $(#[serde(default, deserialize_with = $read)] $field: $kind,)* }

        impl From<WrittenRoute> for Route {
            fn from(written: WrittenRoute) -> Self {
                Self { path: written.path, policy: Policy { $($field: written.$field,)* } }
            }
        }
    };
}

policy_and_route! {
    profile: Option<String> = "filled",
    enabled: Option<bool> = "filled",
    ttl: Option<Span> = "filled",
    lease: Option<Span> = "filled",
    timeout: Option<Span> = "filled",
    on_conflict: Option<OnConflict> = "filled",
    on_error: Option<OnError> = "filled",
    on_unknown: Option<OnUnknown> = "filled",
    keep: Option<Vec<StatusPattern>> = "filled",
    unknown: Option<Vec<StatusPattern>> = "filled",
    dialect: Option<Dialect> = "filled",
    use_cache: Option<bool> = "filled",
    store_body: Option<bool> = "filled",
    key: Key = "or_default",
    wait: Wait = "or_default",
    fingerprint: Fingerprint = "or_default",
    limits: Limits = "or_default",
    operation: Option<String> = "filled",
    scope: Scope = "or_default",
    previous_scope: Scope = "or_default",
    credentials: Option<Credentials> = "filled",
    ignore_headers: Option<OneOrMany> = "filled",
    ignore_cookies: Option<OneOrMany> = "filled",
    recover_url: Option<String> = "filled",
    recover_timeout: Option<Span> = "filled",
    statuses: BTreeMap<Code, u16> = "or_default",
}

/// A path pattern and its policy. In a file the settings stand beside `path`.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(from = "WrittenRoute")]
pub struct Route {
    /// A pattern as in axum: `/payments/{id}/capture` or `/files/{*rest}`.
    pub path: String,
    /// The route's own layer.
    pub policy: Policy,
}

macro_rules! setters {
    ($($(#[$doc:meta])* $name:ident($kind:ty) => $($field:ident).+ = $convert:expr;)*) => {$(
        $(#[$doc])*
        pub fn $name(mut self, value: $kind) -> Self {
            self.$($field).+ = Some($convert(value));
            self
        }
    )*};
}

fn texts(items: impl IntoIterator<Item: ToString>) -> Vec<String> {
    items.into_iter().map(|item| item.to_string()).collect()
}

fn one(text: impl Into<String>) -> OneOrMany {
    OneOrMany(vec![text.into()])
}

fn many(items: impl IntoIterator<Item: ToString>) -> OneOrMany {
    OneOrMany(texts(items))
}

fn patterns(items: impl IntoIterator<Item: ToString>) -> Vec<StatusPattern> {
    texts(items).iter().flat_map(|text| text.parse()).collect()
}

impl Policy {
    /// A layer that sets nothing.
    pub fn new() -> Self {
        Self::default()
    }

    setters! {
        /// The named profile under this call site or route.
        profile(impl Into<String>) => profile = Into::into;
        /// With `false`, everything runs unguarded.
        enabled(bool) => enabled = Into::into;
        /// How long a result is kept after completion. 24 hours by default.
        ttl(impl Into<Span>) => ttl = Into::into;
        /// How long a holder may be silent before its key is unknown. 30 seconds by default.
        lease(impl Into<Span>) => lease = Into::into;
        /// How long an HTTP handler may take to answer, or its response may stall. 5 minutes by default.
        timeout(impl Into<Span>) => timeout = Into::into;
        /// What a duplicate does while the first call runs. It is rejected by default.
        on_conflict(OnConflict) => on_conflict = Into::into;
        /// What a failure that declares nothing does to its key. It makes the key unknown by default.
        on_error(OnError) => on_error = Into::into;
        /// What a retry does after a crash. It is held by default.
        on_unknown(OnUnknown) => on_unknown = Into::into;
        /// The HTTP statuses and classes that are replayed. `["2xx", "3xx", "402"]` by default.
        keep(impl IntoIterator<Item: ToString>) => keep = patterns;
        /// The HTTP statuses and classes that leave the outcome unknown. `[408, 502, 504]` by default.
        unknown(impl IntoIterator<Item: ToString>) => unknown = patterns;
        /// The shape of the engine's own HTTP answers.
        dialect(Dialect) => dialect = Into::into;
        /// Whether the response cache is used, where there is one. It is by default.
        use_cache(bool) => use_cache = Into::into;
        /// With `false`, a record says only that the operation ran, and a retry is told so.
        store_body(bool) => store_body = Into::into;
        /// The header that holds the key. By default that is `Idempotency-Key` or `X-Idempotency-Key`.
        key_header(impl Into<String>) => key.header = one;
        /// The headers of which any may hold the key.
        key_headers(impl IntoIterator<Item: ToString>) => key.header = many;
        /// The query's field that holds the key, in place of a header.
        key_query(impl Into<String>) => key.query = Into::into;
        /// The dotted path of the body's field that holds the key, in place of a header.
        key_field(impl Into<String>) => key.field = one;
        /// The dotted paths of the body's fields that together make the key.
        key_fields(impl IntoIterator<Item: ToString>) => key.field = many;
        /// Whether a request with no key is refused. The layer requires one by default; the proxy does not.
        key_required(bool) => key.required = Into::into;
        /// Which keys are valid.
        key_format(KeyFormat) => key.format = Into::into;
        /// A waiting duplicate's first pause. 10 ms by default.
        wait_delay(impl Into<Span>) => wait.delay = Into::into;
        /// How much longer each pause is than the last. 1.5 by default.
        wait_multiplier(f64) => wait.multiplier = Into::into;
        /// How long a duplicate waits at most. 30 seconds by default.
        wait_max_duration(impl Into<Span>) => wait.max_duration = Into::into;
        /// How many pauses a duplicate waits at most.
        wait_max_attempts(u32) => wait.max_attempts = Into::into;
        /// With `false`, a retry's query, body or arguments are not compared with the first's.
        fingerprint_enabled(bool) => fingerprint.enabled = Into::into;
        /// How a body counts in the fingerprint.
        fingerprint_body(BodyStrategy) => fingerprint.body = Into::into;
        /// What happens to a keyed request with no body.
        fingerprint_empty_body(EmptyBody) => fingerprint.empty_body = Into::into;
        /// The only dotted paths that count in the fingerprint.
        fingerprint_include(impl IntoIterator<Item: ToString>) => fingerprint.include = texts;
        /// The dotted paths that do not count in the fingerprint.
        fingerprint_exclude(impl IntoIterator<Item: ToString>) => fingerprint.exclude = texts;
        /// Further headers that change what a request means, and so must match under a scope too.
        fingerprint_headers(impl IntoIterator<Item: ToString>) => fingerprint.headers = many;
        /// The largest body of a guarded request. 32 MiB by default.
        limits_request(impl Into<Size>) => limits.request = Into::into;
        /// The largest result that is stored. 8 MiB by default.
        limits_response(impl Into<Size>) => limits.response = Into::into;
        /// A trusted header that names the caller, who then has a key space of their own.
        scope_header(impl Into<String>) => scope.header = Into::into;
        /// The header that named the caller before a change of scope.
        previous_scope_header(impl Into<String>) => previous_scope.header = Into::into;
        /// Gives a route a key space of its own, which it shares with the routes that have the same name.
        operation(impl Into<String>) => operation = Into::into;
        /// Further headers that may differ in a retry. A name may start or end with `*`.
        ignore_headers(impl IntoIterator<Item: ToString>) => ignore_headers = many;
        /// Further cookies that may differ in a retry. A name may start or end with `*`.
        ignore_cookies(impl IntoIterator<Item: ToString>) => ignore_cookies = many;
        /// The only headers and cookies that name the caller. By default all do that are not ignored.
        credentials(Credentials) => credentials = Into::into;
        /// How long a recover hook has to answer. 10 seconds by default.
        recover_timeout(impl Into<Span>) => recover_timeout = Into::into;
    }

    /// Changes the HTTP status of one of the engine's own answers.
    pub fn status(mut self, code: Code, status: u16) -> Self {
        self.statuses.insert(code, status);
        self
    }
}
