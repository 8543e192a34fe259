//! Replaying a compressed response to a retry that does not accept its encoding.

use http::{HeaderMap, HeaderName, header};
use onceward::policy::Code;

use crate::protocol::interface::{Endpoint, Replay};
use crate::wire::{Charge, DecodeError, Problem, codings, decode_all, list, remove_in_order};

/// These describe the compressed bytes.
const ABOUT_ENCODING: [&str; 6] =
    ["content-encoding", "content-length", "content-digest", "repr-digest", "digest", "content-md5"];

/// Decompresses the response, within `limits.response`, unless the retry names its encoding as acceptable.
pub(super) fn adapt(endpoint: Endpoint, retry: &HeaderMap, response: &mut Replay) -> Result<(), Problem> {
    let codings = codings(response.headers());
    if codings.iter().all(|coding| accepts(retry, coding)) {
        return Ok(());
    }
    match decode_all(&codings, &response.body().data, endpoint.route.settings().response_limit) {
        Ok(content) => response.body_mut().data = Charge::cover(endpoint.budget, content)?,
        Err(DecodeError::TooLarge) if retry.contains_key(header::ACCEPT_ENCODING) => {
            let detail = format!(
                "the request ran, and its response is too large to decompress; retry with the same key and {} in \
                 Accept-Encoding",
                codings.join(&b',').escape_ascii()
            );
            return Err(Problem::new(Code::RecordUnreadable, detail));
        }
        // The first caller got these bytes too.
        Err(_) => return Ok(()),
    }
    for name in ABOUT_ENCODING {
        remove_in_order(response.headers_mut(), &HeaderName::from_static(name));
    }
    Ok(())
}

fn accepts(request: &HeaderMap, coding: &[u8]) -> bool {
    let is_allowed = |wanted: &[u8]| {
        list(request, &header::ACCEPT_ENCODING).find_map(|item| {
            let (name, weight) =
                str::from_utf8(item).ok().map(|item| item.split_once(';').unwrap_or((item, "")))?;
            let is_zero = weight.split_once('=').is_some_and(|(_, weight)| weight.trim().parse() == Ok(0.0));
            name.trim().as_bytes().eq_ignore_ascii_case(wanted).then_some(!is_zero)
        })
    };
    is_allowed(coding).or_else(|| is_allowed(b"*")).unwrap_or(false)
}
