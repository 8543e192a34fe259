//! The values that settings take.

use std::fmt;
use std::str::FromStr;
use std::time::Duration;

use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

use crate::base::FOREVER;

macro_rules! choices {
    ($($(#[$doc:meta])* $name:ident { $($(#[$variant_doc:meta])* $variant:ident,)* })*) => {$(
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
        #[serde(rename_all = "snake_case")]
        pub enum $name { $($(#[$variant_doc])* $variant,)* }
    )*};
}

choices! {
    /// What a duplicate does while the first call runs.
    OnConflict {
        /// It is refused at once.
        Reject,
        /// It waits for the first call's answer.
        Wait,
    }

    /// What a retry does when an earlier attempt may or may not have had its effect.
    OnUnknown {
        /// It is refused until the key is settled.
        Hold,
        /// It runs again, so the effect may happen twice.
        Rerun,
    }

    /// What a failure does to its key when nothing says whether it had its effect: a catch-all error, or a 500.
    OnError {
        /// The key is unknown.
        Hold,
        /// The key is released, so a retry runs, and the effect may happen twice.
        Release,
    }

    /// The shape of the engine's own HTTP answers.
    Dialect {
        /// `application/problem+json`.
        Ietf,
        /// The errors that Stripe's SDKs expect.
        Stripe,
    }

    /// Which keys are valid.
    KeyFormat {
        /// Any text.
        Any,
        /// UUIDs only.
        Uuid,
    }

    /// How a body counts in the fingerprint.
    BodyStrategy {
        /// By its meaning, where its type is known.
        Canonical,
        /// By its bytes, less the white space outside JSON strings.
        Normalized,
        /// By its bytes.
        Raw,
    }

    /// What happens to a keyed request with no body.
    EmptyBody {
        /// It is guarded like any other.
        Allow,
        /// It is refused.
        Reject,
    }
}

/// A length of time as people write it: `30s`, `24h`, `1 day`, `PT5M` or `forever`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Span(pub Duration);

impl Span {
    /// Longer than any record needs.
    pub const FOREVER: Self = Self(FOREVER);
}

impl From<Duration> for Span {
    fn from(duration: Duration) -> Self {
        Self(duration.min(FOREVER))
    }
}

impl FromStr for Span {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let text = text.trim().to_ascii_lowercase();
        if matches!(&*text, "forever" | "for ever") {
            return Ok(Self::FOREVER);
        }
        text.parse::<jiff::Span>()
            .and_then(|span| span.to_duration(jiff::SpanRelativeTo::days_are_24_hours()))
            .and_then(Duration::try_from)
            .map(Self::from)
            .map_err(|_| {
                format!("{text:?} is not a length of time; use a unit from ms to weeks, as in \"30s\", \"24h\" or \"7 days\"")
            })
    }
}

impl fmt::Display for Span {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match jiff::SignedDuration::try_from(self.0) {
            Ok(duration) if self.0 < FOREVER => write!(f, "{duration:#}"),
            _ => f.write_str("forever"),
        }
    }
}

/// A number of bytes as people write it: `4096`, `64KiB` or `1.5 MB`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, derive_more::Display, derive_more::From)]
#[display("{}", bytesize::ByteSize(*_0 as u64))]
pub struct Size(pub usize);

impl FromStr for Size {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let size =
            text.trim().parse::<bytesize::ByteSize>().ok().and_then(|size| usize::try_from(size.0).ok());
        size.map(Self).ok_or_else(|| format!("{text:?} is not a size; write it as \"64KiB\" or \"8MiB\""))
    }
}

/// A status or a class of them, as written: `402` or `2xx`.
#[derive(Clone, Debug, PartialEq, Eq, derive_more::Display)]
pub(super) struct StatusPattern(pub(super) String);

impl FromStr for StatusPattern {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        Ok(Self(text.trim().to_ascii_lowercase()))
    }
}

/// A list of names, of which a single one needs no brackets.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(super) struct OneOrMany(pub(super) Vec<String>);

impl<'de> Deserialize<'de> for OneOrMany {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        #[derive(Deserialize)]
        #[serde(untagged, expecting = "expected a name in quotes, or a list of them")]
        enum Written {
            One(String),
            Many(Vec<String>),
        }
        Ok(Self(match Written::deserialize(deserializer)? {
            Written::One(name) => vec![name],
            Written::Many(names) => names,
        }))
    }
}

/// Reads a value from a string or, since people leave out the quotes, from a number's text.
struct Text<T>(std::marker::PhantomData<T>, &'static str);

impl<T: FromStr<Err = String>> de::Visitor<'_> for Text<T> {
    type Value = T;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.1)
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<T, E> {
        text.parse().map_err(E::custom)
    }

    fn visit_i64<E: de::Error>(self, number: i64) -> Result<T, E> {
        self.visit_str(&number.to_string())
    }

    fn visit_u64<E: de::Error>(self, number: u64) -> Result<T, E> {
        self.visit_str(&number.to_string())
    }
}

macro_rules! serde_as_text {
    ($($name:ident: $expected:literal,)*) => {$(
        impl<'de> Deserialize<'de> for $name {
            fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
                deserializer.deserialize_any(Text(std::marker::PhantomData, $expected))
            }
        }

        impl Serialize for $name {
            fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
                serializer.collect_str(self)
            }
        }
    )*};
}

serde_as_text! {
    Span: "a length of time such as \"30s\"",
    Size: "a size such as \"8MiB\"",
    StatusPattern: "a status such as 402, or a class such as \"2xx\"",
}
