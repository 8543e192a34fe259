//! How `Content-Type` says to read a body.

use http::{HeaderMap, header};

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Media {
    Json,
    Form,
    Multipart { boundary: String },
    Other,
}

impl Media {
    pub(crate) fn of(headers: &HeaderMap) -> Self {
        let essence = essence(headers);
        let is = |name: &str| essence.eq_ignore_ascii_case(name.as_bytes());
        let has_suffix =
            essence.last_chunk::<5>().is_some_and(|suffix| suffix.eq_ignore_ascii_case(b"+json"));
        if is("application/json") || has_suffix {
            Self::Json
        } else if is("application/x-www-form-urlencoded") {
            Self::Form
        } else if essence.first_chunk::<10>().is_some_and(|kind| kind.eq_ignore_ascii_case(b"multipart/")) {
            boundary(headers).map_or(Self::Other, |boundary| Self::Multipart { boundary })
        } else {
            Self::Other
        }
    }

    pub(crate) fn has_fields(&self) -> bool {
        *self != Self::Other
    }
}

/// The media type without its parameters.
pub(crate) fn essence(headers: &HeaderMap) -> &[u8] {
    let value = headers.get(header::CONTENT_TYPE).map_or(&[][..], |value| value.as_bytes());
    value.split(|byte| *byte == b';').next().unwrap_or_default().trim_ascii()
}

fn boundary(headers: &HeaderMap) -> Option<String> {
    let media: mime::Mime = headers.get(header::CONTENT_TYPE)?.to_str().ok()?.parse().ok()?;
    Some(media.get_param(mime::BOUNDARY)?.to_string())
}
