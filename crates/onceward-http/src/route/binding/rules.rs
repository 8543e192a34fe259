//! Which headers and cookies count on a route, and as what.

use std::borrow::Cow;

use onceward::policy::{KeySource, Settings};

use super::names::{ACCOUNT_HEADERS, IGNORED_COOKIES, IGNORED_HEADERS, NamePatterns, REQUEST_HEADERS};

/// What a header or cookie says. Those that count more often come first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Role {
    /// What is asked for.
    Request,
    /// Which of the caller's accounts is meant.
    Account,
    /// Who asks, by the setting `credentials`.
    Credential,
    /// Perhaps who asks.
    Unlisted,
    Ignored,
}

pub(crate) struct HeaderRules {
    key_headers: NamePatterns,
    /// From `fingerprint.headers`.
    request_headers: NamePatterns,
    /// Those of them that would otherwise be ignored.
    pub(super) unignored: Vec<String>,
    credential_headers: NamePatterns,
    credential_cookies: NamePatterns,
    has_credentials: bool,
    /// Whether the application never sees the headers that `Connection` names.
    pub(super) drops_hop_by_hop: bool,
    ignored_headers: NamePatterns,
    ignored_cookies: NamePatterns,
}

impl HeaderRules {
    pub(crate) fn new(settings: &Settings, drops_hop_by_hop: bool) -> Self {
        let headers = |names: &[String]| NamePatterns::new(names.iter().map(|name| name.replace('_', "-")));
        let credentials = settings.credentials.clone().unwrap_or_default();
        let mut rules = Self {
            key_headers: match &settings.key_source {
                KeySource::Header(names) => NamePatterns::new(names),
                _ => NamePatterns::default(),
            },
            request_headers: NamePatterns::default(),
            unignored: Vec::new(),
            credential_headers: headers(&credentials.headers),
            credential_cookies: NamePatterns::new(&credentials.cookies),
            drops_hop_by_hop,
            has_credentials: settings.credentials.is_some(),
            ignored_headers: headers(&settings.ignore_headers),
            ignored_cookies: NamePatterns::new(&settings.ignore_cookies),
        };
        let named = settings.fingerprint.headers.iter().map(|name| name.to_ascii_lowercase());
        rules.unignored = named.filter(|name| rules.of_header(name.as_bytes()) == Role::Ignored).collect();
        Self { request_headers: headers(&settings.fingerprint.headers), ..rules }
    }

    /// `name` is in lower case.
    pub(super) fn of_header(&self, name: &[u8]) -> Role {
        if self.key_headers.has_exactly(name) {
            return Role::Ignored;
        }
        // Servers in the manner of CGI read an underscore as a hyphen.
        let name: &[u8] = &match name.contains(&b'_') {
            true => Cow::Owned(name.iter().map(|byte| if *byte == b'_' { b'-' } else { *byte }).collect()),
            false => Cow::Borrowed(name),
        };
        let is_credential = self.credential_headers.covers(name);
        if self.request_headers.covers(name) {
            Role::Request
        } else if !is_credential
            && (self.ignored_headers.has_exactly(name) || IGNORED_HEADERS.has_exactly(name))
        {
            Role::Ignored
        } else if REQUEST_HEADERS.covers(name) {
            Role::Request
        } else if ACCOUNT_HEADERS.covers(name) {
            Role::Account
        } else if is_credential {
            Role::Credential
        } else if self.ignored_headers.covers(name) || IGNORED_HEADERS.covers(name) {
            Role::Ignored
        } else {
            Role::Unlisted
        }
    }

    pub(super) fn of_cookie(&self, name: &[u8]) -> Role {
        let name = name.to_ascii_lowercase();
        if self.credential_cookies.covers(&name) {
            Role::Credential
        } else if self.ignored_cookies.covers(&name) || IGNORED_COOKIES.covers(&name) {
            Role::Ignored
        } else {
            // A setting may name the whole header.
            self.of_header(b"cookie")
        }
    }

    /// Whether a difference in such a name makes it another caller's request, given that no scope names the caller.
    pub(super) fn names_caller(&self, role: Role) -> bool {
        matches!(role, Role::Account | Role::Credential) || (role == Role::Unlisted && !self.has_credentials)
    }

    /// Whether a setting asks for this header, so that it can't be ignored.
    pub(super) fn asks_for(&self, header: &[u8]) -> bool {
        self.request_headers.covers(header) || self.credential_headers.covers(header)
    }
}
