//! The fingerprint of an HTTP request. The recipe is a storage format.

use bytes::Bytes;
use http::request::Parts;
use onceward::Fingerprint;
use onceward::fingerprint::{Hasher, Selection};
use onceward::policy::BodyStrategy;

use crate::route::{Route, Verbatim, digest};
use crate::wire::{Fields, Job, Media, Payload, SMALL_BODY, essence, for_each_part, original_uri};

// The tags of the parts that are hashed. The engine's `Hasher` adds those for whole bodies.
const METHOD: u8 = b'm';
const PATH: u8 = b'p';
const QUERY_NAME: u8 = b'q';
const FORM: u8 = b'F';
const FIELD_NAME: u8 = b'f';
const VALUE: u8 = b'v';
const MULTIPART: u8 = b'M';
const FILE_NAME: u8 = b'l';
const DISPOSITION: u8 = b'd';
const PART_TYPE: u8 = b't';
const CUSTOM: u8 = b'C';
const ENCODING: u8 = b'e';

/// The request's fingerprint, and the digest by which it is known under any settings.
pub(crate) fn of(route: &Route, head: &Parts, body: &Payload, key: &str) -> Job<(Fingerprint, Verbatim)> {
    let both = |route: &Route, head: &Parts, body: &Payload, key: &str| {
        let (uri, content) = (original_uri(head), body.content());
        let target = [head.method.as_str(), uri.path(), uri.query().unwrap_or_default()].map(str::as_bytes);
        let verbatim = digest(key, target.into_iter().chain([&content[..]]));
        (compute(route, head, body, false), verbatim)
    };
    if body.content().len() <= SMALL_BODY {
        return Job::Done(both(route, head, body, key));
    }
    let (route, head, body, key) = (route.clone(), head.clone(), body.clone(), key.to_owned());
    Job::Blocking(Box::new(move || both(&route, &head, &body, &key)))
}

/// The fingerprint that a record in format 1 has for this request, if it may differ from today's. In that format a
/// body counted with its compression, and a query with all its fields.
pub(crate) fn in_format1(route: &Route, head: &Parts, body: &Payload) -> Option<Fingerprint> {
    let may_differ = body.decompressed.is_some() || original_uri(head).query().is_some();
    may_differ.then(|| compute(route, head, body, true))
}

fn compute(route: &Route, head: &Parts, payload: &Payload, is_format1: bool) -> Fingerprint {
    if let Some(recipe) = &route.recipe {
        return recipe.fingerprint(head, payload.as_sent());
    }
    let body = if is_format1 { payload.as_sent() } else { payload.content() };
    let message = payload.message.as_deref();
    let (settings, mut hasher, uri) = (&route.settings().fingerprint, Hasher::new(), original_uri(head));
    hasher.part(METHOD, head.method.as_str().as_bytes());
    hasher.part(PATH, uri.path().as_bytes());
    // Even without a fingerprint, one route's response is never replayed on another.
    if !settings.enabled {
        return hasher.finish();
    }
    if let Some(query) = uri.query() {
        let selection = if is_format1 { &Selection::default() } else { &settings.selection };
        add_fields(&mut hasher, QUERY_NAME, query.as_bytes(), selection);
    }
    if let Some(encoding) = message.and_then(|message| message.unknown_encoding.as_ref()) {
        hasher.part(ENCODING, encoding);
    }
    let canonical = message.and_then(|message| message.json.as_ref());
    match settings.body {
        BodyStrategy::Canonical if let Some(json) = canonical => hasher.json(json, &settings.selection),
        _ if body.is_empty() => {}
        // In a binary message, the bytes of white space are data.
        BodyStrategy::Normalized if message.is_some() => hasher.raw(body),
        BodyStrategy::Raw => hasher.raw(body),
        BodyStrategy::Normalized => hasher.normalized(body),
        BodyStrategy::Canonical => add_canonical(&mut hasher, route, head, body),
    }
    hasher.finish()
}

fn add_canonical(hasher: &mut Hasher, route: &Route, head: &Parts, body: &Bytes) {
    let selection = &route.settings().fingerprint.selection;
    let is_its_type = |name: &String| essence(&head.headers).eq_ignore_ascii_case(name.as_bytes());
    if let Some((_, canonicalizer)) = route.canonicalizers.iter().find(|(name, _)| is_its_type(name)) {
        return match canonicalizer(body) {
            Some(canonical) => hasher.part(CUSTOM, &canonical),
            None => hasher.raw(body),
        };
    }
    match Media::of(&head.headers) {
        Media::Json => hasher.json(body, selection),
        Media::Form => {
            hasher.part(FORM, &[]);
            add_fields(hasher, FIELD_NAME, body, selection);
        }
        Media::Multipart { boundary } => match with_parts(hasher.clone(), body, &boundary, selection) {
            Some(with_parts) => *hasher = with_parts,
            None => hasher.raw(body),
        },
        Media::Other => hasher.raw(body),
    }
}

fn add_fields(hasher: &mut Hasher, name_tag: u8, encoded: &[u8], selection: &Selection) {
    for (name, value) in
        Fields::parse(encoded).sorted().iter().filter(|(name, _)| selection.counts_field(name))
    {
        hasher.part(name_tag, name);
        hasher.part(VALUE, value);
    }
}

fn with_parts(mut hasher: Hasher, body: &Bytes, boundary: &str, selection: &Selection) -> Option<Hasher> {
    hasher.part(MULTIPART, &[]);
    for_each_part(body, boundary, |part| {
        let name = part.name.as_deref().map(str::as_bytes);
        if name.is_some_and(|name| !selection.counts_field(name)) {
            return;
        }
        let labels = [
            (FIELD_NAME, name),
            (FILE_NAME, part.file_name.as_deref().map(str::as_bytes)),
            (DISPOSITION, part.disposition.as_ref().map(|value| value.as_bytes())),
            (PART_TYPE, part.content_type.as_ref().map(|value| value.as_bytes())),
        ];
        for (tag, label) in labels {
            label.inspect(|label| hasher.part(tag, label));
        }
        hasher.part(VALUE, &part.bytes);
    })?;
    Some(hasher)
}
