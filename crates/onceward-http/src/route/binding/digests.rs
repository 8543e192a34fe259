//! The stored form of a binding. The encoding is a storage format.
//!
//! Every name that is not ignored is stored, even where a scope makes it unnecessary. Which names count is decided
//! when a retry comes, so a retry may span a change of settings.

use std::borrow::Cow;

use http::header;
use http::request::Parts;
use onceward::fingerprint::Hasher;
use serde::{Deserialize, Serialize};
use serde_bytes::Bytes;
use smallvec::SmallVec;

use super::rules::{HeaderRules, Role};
use super::values::{self, Values};
use crate::wire::is_hop_by_hop;

/// Further and longer names share a digest, so that a record stays small.
const MAX_NAMES: usize = 64;
const MAX_NAME_LENGTH: usize = 160;

/// A guess can only be tried by sending a request, so 80 bits are plenty.
pub(super) type Digest = [u8; 10];
/// Stands for a header that was looked for and was absent.
pub(super) const ABSENT: Digest = [0; 10];

/// The digest of a request's method, target and content, which no setting changes.
pub(crate) type Verbatim = [u8; 16];

/// The digest of a scope's source.
pub(crate) type SourceTag = [u8; 4];

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(super) enum Name<'a> {
    Host,
    Authorization,
    Header(&'a str),
    Cookie(#[serde(borrow)] &'a Bytes),
    /// All further names that are known to count.
    MoreListed,
    MoreUnlisted,
}

/// Stored in postcard's encoding.
#[derive(Serialize, Deserialize)]
pub(crate) struct Binding<'a> {
    /// None where a recipe of the application's judges the request, since that may look at anything.
    pub(crate) verbatim: Option<Verbatim>,
    /// The source of its scope. After a change of scope, the same name may be another caller's.
    pub(crate) scope_source: Option<SourceTag>,
    #[serde(borrow)]
    pub(super) digests: SmallVec<[(Name<'a>, Digest); 8]>,
}

impl<'a> Binding<'a> {
    /// The key salts the digests, so that a store's reader can't tell which records share a value.
    pub(crate) fn of(
        request: &'a Parts,
        rules: &'a HeaderRules,
        key: &str,
        verbatim: Option<Verbatim>,
    ) -> Self {
        let mut found: SmallVec<[(Role, Name<'a>, Digest); 8]> = SmallVec::new();
        let mut add = |role, name: Name<'a>, values: &[Cow<'_, [u8]>]| {
            if role != Role::Ignored && !values.is_empty() {
                found.push((
                    role,
                    name,
                    digest(key, [name.text()].into_iter().chain(values.iter().map(|value| &**value))),
                ));
            }
        };
        add(rules.of_header(b"host"), Name::Host, &values::of_host(request));
        for name in request.headers.keys().filter(|name| *name != header::HOST && *name != header::COOKIE) {
            match rules.of_header(name.as_ref()) {
                Role::Ignored => {}
                _ if rules.drops_hop_by_hop && is_hop_by_hop(name, &request.headers) => {}
                role => add(role, Name::of_header(name.as_str()), &values::of_header(request, name)),
            }
        }
        let mut cookies = Vec::from_iter(values::cookies(&request.headers));
        cookies.sort_by_key(|(name, _)| *name);
        for namesakes in cookies.chunk_by(|one, other| one.0 == other.0) {
            let (name, values) = (namesakes[0].0, namesakes.iter().map(|(_, value)| Cow::Borrowed(*value)));
            add(rules.of_cookie(name), Name::Cookie(Bytes::new(name)), &Values::from_iter(values));
        }
        let absent = rules.unignored.iter().filter(|name| !request.headers.contains_key(*name));
        found.extend(absent.map(|name| (Role::Request, Name::of_header(name), ABSENT)));
        found.sort_unstable();

        let (mut digests, mut more) = (SmallVec::new(), [Vec::new(), Vec::new()]);
        for (role, name, digest) in found {
            if digests.len() < MAX_NAMES && name.text().len() <= MAX_NAME_LENGTH {
                digests.push((name, digest));
            } else {
                let kind = u8::from(matches!(name, Name::Cookie(_)));
                more[usize::from(role == Role::Unlisted)].extend([kind].into_iter().chain(digest));
            }
        }
        let shared =
            [Name::MoreListed, Name::MoreUnlisted].into_iter().zip(more).filter(|(_, all)| !all.is_empty());
        digests.extend(shared.map(|(name, all)| (name, digest(key, [&all[..]]))));
        Self { verbatim, scope_source: None, digests }
    }

    pub(crate) fn encode(&self) -> Vec<u8> {
        postcard::to_extend(self, Vec::with_capacity(128)).expect("plain fields always fit a vector")
    }

    pub(crate) fn decode(stored: &'a [u8]) -> Option<Self> {
        postcard::from_bytes(stored).ok().filter(|binding: &Self| binding.digests.len() <= MAX_NAMES + 2)
    }

    pub(super) fn get(&self, wanted: Name<'_>) -> Option<Digest> {
        self.digests.iter().find(|(name, _)| *name == wanted).map(|(_, digest)| *digest)
    }
}

impl<'a> Name<'a> {
    pub(super) fn of_header(name: &'a str) -> Self {
        match name {
            "host" => Self::Host,
            "authorization" => Self::Authorization,
            other => Self::Header(other),
        }
    }

    pub(super) fn text(self) -> &'a [u8] {
        match self {
            Self::Host => b"host",
            Self::Authorization => b"authorization",
            Self::Header(name) => name.as_bytes(),
            Self::Cookie(name) => name,
            Self::MoreListed | Self::MoreUnlisted => b"",
        }
    }
}

pub(crate) fn digest<'a, const N: usize>(key: &str, parts: impl IntoIterator<Item = &'a [u8]>) -> [u8; N] {
    let mut hasher = Hasher::new();
    hasher.part(b'k', key.as_bytes());
    parts.into_iter().for_each(|part| hasher.part(b'v', part));
    let whole = hasher.digest();
    std::array::from_fn(|index| whole[index])
}
