//! How `Content-Type` says to read a body.

use http::{HeaderMap, header};

pub(crate) const BYTE_ORDER_MARK: &[u8] = b"\xef\xbb\xbf";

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
            Self::Multipart { boundary: boundary(headers).unwrap_or_default() }
        } else {
            Self::Other
        }
    }

    /// How a lenient parser may read a body with this start, whatever its type says.
    pub(crate) fn sniff(start: &[u8]) -> Self {
        let text = start.strip_prefix(BYTE_ORDER_MARK).unwrap_or(start).trim_ascii_start();
        let is_in_name = |byte: &&u8| **byte > b' ' && !b"=&<\"".contains(byte);
        let is_wide = matches!(
            text,
            [0, b'{' | b'[', ..] | [0xfe, 0xff, 0, b'{' | b'[', ..] | [0xff, 0xfe, b'{' | b'[', 0, ..]
        );
        match text.iter().find(|byte| !is_in_name(byte)) {
            _ if is_wide || matches!(text.first(), None | Some(b'{' | b'[')) => Self::Json,
            Some(b'=' | b'&') => Self::Form,
            _ => Self::Other,
        }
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
