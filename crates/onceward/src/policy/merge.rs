//! Merges layers setting by setting, and holds the built-in defaults.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use serde::Serialize;

use super::error::PolicyError;
use super::layer::{Policy, Scope};
use super::settings::{FingerprintSettings, KeySource, ScopeSource, Settings, WaitSettings};
use super::statuses::{Code, StatusTable};
use super::values::{
    BodyStrategy, Dialect, EmptyBody, KeyFormat, OnConflict, OnError, OnUnknown, OneOrMany, Size, Span,
    StatusPattern,
};
use crate::base::Verdict;
use crate::format::fingerprint::Selection;

/// One effective setting and the layer that it came from.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Origin {
    /// Its name in a file.
    pub setting: String,
    /// Its value, as JSON. It is `null` where the setting is unset.
    pub value: String,
    /// The route or call site, `profile "NAME"`, `defaults` or `built in`.
    pub layer: String,
}

#[derive(Clone, Serialize)]
#[serde(rename_all = "snake_case")]
enum Paths {
    Include(Vec<String>),
    Exclude(Vec<String>),
}

pub(super) struct Merge<'a> {
    /// Highest first, each with its place.
    layers: Vec<(String, &'a Policy)>,
    origins: Vec<Origin>,
}

impl<'a> Merge<'a> {
    pub(super) fn new(layers: Vec<(String, &'a Policy)>) -> Self {
        Self { layers, origins: Vec::new() }
    }

    pub(super) fn origins(mut self) -> Result<Vec<Origin>, PolicyError> {
        self.settings()?;
        Ok(self.origins)
    }

    pub(super) fn settings(&mut self) -> Result<Settings, PolicyError> {
        let seconds = Duration::from_secs;
        let key_header = KeySource::Header(vec!["Idempotency-Key".into(), "X-Idempotency-Key".into()]);
        Ok(Settings {
            enabled: self.pick("enabled", |layer| layer.enabled, true),
            ttl: self.pick_span("ttl", |layer| layer.ttl, seconds(24 * 3600)),
            lease: self.pick_span("lease", |layer| layer.lease, seconds(30)),
            timeout: self.pick_span("timeout", |layer| layer.timeout, seconds(300)),
            on_conflict: self.pick("on_conflict", |layer| layer.on_conflict, OnConflict::Reject),
            on_error: self.pick("on_error", |layer| layer.on_error, OnError::Hold),
            on_unknown: self.pick("on_unknown", |layer| layer.on_unknown, OnUnknown::Hold),
            status_table: self.status_table(),
            dialect: self.pick("dialect", |layer| layer.dialect, Dialect::Ietf),
            use_cache: self.pick("use_cache", |layer| layer.use_cache, true),
            store_body: self.pick("store_body", |layer| layer.store_body, true),
            key_source: self.pick("key", key_source, key_header),
            key_required: self.pick_optional("key.required", |layer| layer.key.required),
            key_format: self.pick("key.format", |layer| layer.key.format, KeyFormat::Any),
            wait: WaitSettings {
                delay: self.pick_span("wait.delay", |layer| layer.wait.delay, Duration::from_millis(10)),
                multiplier: self.pick("wait.multiplier", |layer| layer.wait.multiplier, 1.5),
                max_duration: self.pick_span(
                    "wait.max_duration",
                    |layer| layer.wait.max_duration,
                    seconds(30),
                ),
                max_attempts: self.pick_optional("wait.max_attempts", |layer| layer.wait.max_attempts),
            },
            fingerprint: self.fingerprint()?,
            request_limit: self.pick("limits.request", |layer| layer.limits.request, Size(32 << 20)).0,
            response_limit: self.pick("limits.response", |layer| layer.limits.response, Size(8 << 20)).0,
            operation: self.pick_optional("operation", |layer| layer.operation.clone()),
            scope: self.pick_optional("scope", |layer| scope_source(&layer.scope)),
            previous_scope: self.pick_optional("previous_scope", |layer| scope_source(&layer.previous_scope)),
            ignore_headers: self.gather("ignore_headers", |layer| &layer.ignore_headers),
            ignore_cookies: self.gather("ignore_cookies", |layer| &layer.ignore_cookies),
            credentials: self.pick_optional("credentials", |layer| layer.credentials.clone()),
            recover_url: self.pick_optional("recover_url", |layer| layer.recover_url.clone()),
            recover_timeout: self.pick_span("recover_timeout", |layer| layer.recover_timeout, seconds(10)),
            statuses: self.statuses(),
        })
    }

    fn fingerprint(&mut self) -> Result<FingerprintSettings, PolicyError> {
        let enabled = self.pick("fingerprint.enabled", |layer| layer.fingerprint.enabled, true);
        let body = self.pick("fingerprint.body", |layer| layer.fingerprint.body, BodyStrategy::Canonical);
        let empty_body =
            self.pick("fingerprint.empty_body", |layer| layer.fingerprint.empty_body, EmptyBody::Allow);
        let selection = match self.pick("fingerprint.paths", paths, Paths::Exclude(Vec::new())) {
            Paths::Include(paths) => Selection::include(paths),
            Paths::Exclude(paths) => Selection::exclude(paths),
        };
        if body != BodyStrategy::Canonical && !selection.is_everything() {
            let place = |rank: usize| self.layers[rank].0.as_str();
            let problem = format!(
                "fingerprint.include and exclude (from {}) need fingerprint.body = \"canonical\"; \
                 set that, or exclude = []",
                place(self.rank(paths))
            );
            return Err(PolicyError::new(place(self.rank(|layer| layer.fingerprint.body)), problem));
        }
        let headers = self.gather("fingerprint.headers", |layer| &layer.fingerprint.headers);
        Ok(FingerprintSettings { enabled, body, empty_body, selection, headers })
    }

    fn status_table(&mut self) -> StatusTable {
        let list = |texts: [&str; 3]| texts.map(|text| StatusPattern(text.into())).to_vec();
        let keep = self.pick("keep", |layer| layer.keep.clone(), list(["2xx", "3xx", "402"]));
        let unknown = self.pick("unknown", |layer| layer.unknown.clone(), list(["408", "502", "504"]));
        let mut lists = [(&keep[..], Verdict::Keep), (&unknown[..], Verdict::Unknown)];
        if self.rank(|layer| layer.unknown.as_ref()) < self.rank(|layer| layer.keep.as_ref()) {
            lists.reverse();
        }
        StatusTable::new(lists)
    }

    fn statuses(&mut self) -> BTreeMap<Code, u16> {
        let codes: BTreeSet<_> =
            self.layers.iter().flat_map(|(_, layer)| layer.statuses.keys()).copied().collect();
        let status = |code: Code| {
            let name = format!("statuses.{}", code.name());
            (code, self.pick(&name, |layer| layer.statuses.get(&code).copied(), code.default_status()))
        };
        codes.into_iter().map(status).collect()
    }

    /// The index of the highest layer that has the setting, or one past the lowest.
    fn rank<T>(&self, get: impl Fn(&'a Policy) -> Option<T>) -> usize {
        self.layers.iter().position(|(_, layer)| get(layer).is_some()).unwrap_or(self.layers.len())
    }

    fn pick<T: Serialize>(&mut self, name: &str, get: impl Fn(&Policy) -> Option<T>, built_in: T) -> T {
        let found = self.layers.iter().find_map(|(place, layer)| Some((place.as_str(), get(layer)?)));
        let (layer, value) = found.unwrap_or(("built in", built_in));
        let shown = serde_json::to_string(&value).unwrap_or_default();
        self.origins.push(Origin { setting: name.into(), value: shown, layer: layer.into() });
        value
    }

    /// A list that each layer adds to.
    fn gather(&mut self, name: &str, get: impl Fn(&Policy) -> &Option<OneOrMany>) -> Vec<String> {
        let lists =
            self.layers.iter().filter_map(|(place, layer)| Some((place.as_str(), &get(layer).as_ref()?.0)));
        let (places, lists): (Vec<_>, Vec<_>) = lists.unzip();
        let names = Vec::from_iter(lists.into_iter().flatten().cloned());
        let layer = if places.is_empty() { "built in".into() } else { places.join(", ") };
        let value = serde_json::to_string(&names).unwrap_or_default();
        self.origins.push(Origin { setting: name.into(), value, layer });
        names
    }

    /// `Span::from` caps it at "for ever", so that adding it to a time can't overflow.
    fn pick_span(
        &mut self,
        name: &str,
        get: impl Fn(&Policy) -> Option<Span>,
        built_in: Duration,
    ) -> Duration {
        Span::from(self.pick(name, get, Span(built_in)).0).0
    }

    fn pick_optional<T: Serialize>(&mut self, name: &str, get: impl Fn(&Policy) -> Option<T>) -> Option<T> {
        self.pick(name, |layer| get(layer).map(Some), None)
    }
}

fn key_source(Policy { key, .. }: &Policy) -> Option<KeySource> {
    (key.header.clone().map(|names| KeySource::Header(names.0)))
        .or_else(|| key.query.clone().map(KeySource::Query))
        .or_else(|| key.field.clone().map(|paths| KeySource::Field(paths.0)))
}

fn scope_source(scope: &Scope) -> Option<ScopeSource> {
    (scope.header.clone().map(ScopeSource::Header))
        .or_else(|| scope.auth_url.clone().map(ScopeSource::AuthUrl))
        .or_else(|| scope.jwt.clone().map(ScopeSource::Jwt))
}

fn paths(Policy { fingerprint, .. }: &Policy) -> Option<Paths> {
    fingerprint
        .include
        .clone()
        .map(Paths::Include)
        .or_else(|| fingerprint.exclude.clone().map(Paths::Exclude))
}
