//! The fingerprint of an HTTP request. The recipe is a storage format.

use std::sync::Arc;

use bytes::Bytes;
use http::request::Parts;
use onceward::Fingerprint;
use onceward::fingerprint::{Hasher, Selection};
use onceward::policy::BodyStrategy;

use super::body::Buffered;
use super::form::{Fields, for_each_part};
use super::{Media, media, off_thread};
use crate::Recipe;
use crate::binding::{Verbatim, digest};
use crate::budget::SMALL_BODY;
use crate::grpc::Message;
use crate::guard::{Route, whole_uri};
use crate::hooks::Canonicalizer;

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

#[derive(Clone)]
pub(crate) struct Fingerprinter {
    recipe: Option<Arc<dyn Recipe>>,
    canonicalizers: Arc<[(String, Canonicalizer)]>,
}

impl Fingerprinter {
    pub(crate) fn new(recipe: Option<Arc<dyn Recipe>>, canonicalizers: Vec<(String, Canonicalizer)>) -> Self {
        Self { recipe, canonicalizers: canonicalizers.into() }
    }

    /// The request's fingerprint, and the digest by which it is known under any settings.
    pub(super) async fn fingerprint(
        &self,
        route: &Route,
        head: &Parts,
        body: &Buffered,
        key: &str,
    ) -> (Fingerprint, Verbatim) {
        let has_recipe = self.recipe_of(route).is_some();
        let (content, counted, message) =
            (body.content(), if has_recipe { body.as_sent() } else { body.content() }, &body.message);
        if content.len() <= SMALL_BODY {
            return (
                self.compute(route, head, counted, message.as_deref(), true),
                verbatim(head, content, key),
            );
        }
        let owned = Box::new((self.clone(), route.clone(), head.clone(), key.to_owned()));
        let (content, counted, message) = (content.clone(), counted.clone(), message.clone());
        Box::pin(off_thread(move || {
            let (this, route, head, key) = *owned;
            (this.compute(&route, &head, &counted, message.as_deref(), true), verbatim(&head, &content, &key))
        }))
        .await
    }

    /// The fingerprint that a record in format 1 has for this request, if it may differ from today's. There a body
    /// counted with its compression, and a query whole.
    pub(super) fn in_format1(&self, route: &Route, head: &Parts, body: &Buffered) -> Option<Fingerprint> {
        let may_differ = body.decoded.is_some() || whole_uri(head).query().is_some();
        may_differ.then(|| self.compute(route, head, body.as_sent(), body.message.as_deref(), false))
    }

    pub(super) fn recipe_of(&self, route: &Route) -> Option<&dyn Recipe> {
        self.recipe.as_deref().filter(|_| route.settings().fingerprint.enabled)
    }

    fn compute(
        &self,
        route: &Route,
        head: &Parts,
        body: &Bytes,
        message: Option<&Message>,
        selects_query: bool,
    ) -> Fingerprint {
        if let Some(recipe) = self.recipe_of(route) {
            return recipe.fingerprint(head, body);
        }
        let (settings, mut hasher, uri) = (&route.settings().fingerprint, Hasher::new(), whole_uri(head));
        hasher.part(METHOD, head.method.as_str().as_bytes());
        hasher.part(PATH, uri.path().as_bytes());
        // Even without a fingerprint, one route's response is never replayed on another.
        if !settings.enabled {
            return hasher.finish();
        }
        if let Some(query) = uri.query() {
            let selection = if selects_query { &settings.selection } else { &Selection::default() };
            add_fields(&mut hasher, QUERY_NAME, query.as_bytes(), selection);
        }
        if let Some(encoding) = message.and_then(|message| message.packed_with.as_ref()) {
            hasher.part(ENCODING, encoding);
        }
        let spelling = message.and_then(|message| message.json.as_ref());
        match settings.body {
            BodyStrategy::Canonical if let Some(json) = spelling => hasher.json(json, &settings.selection),
            _ if body.is_empty() => {}
            // In a binary message, the bytes of white space are data.
            BodyStrategy::Normalized if message.is_some() => hasher.raw(body),
            BodyStrategy::Raw => hasher.raw(body),
            BodyStrategy::Normalized => hasher.normalized(body),
            BodyStrategy::Canonical => self.add_canonical(&mut hasher, head, body, &settings.selection),
        }
        hasher.finish()
    }

    fn add_canonical(&self, hasher: &mut Hasher, head: &Parts, body: &Bytes, selection: &Selection) {
        let is_its_type = |name: &String| media::essence(&head.headers).eq_ignore_ascii_case(name.as_bytes());
        if let Some((_, canonicalizer)) = self.canonicalizers.iter().find(|(name, _)| is_its_type(name)) {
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
}

fn verbatim(head: &Parts, content: &[u8], key: &str) -> Verbatim {
    let uri = whole_uri(head);
    digest(
        key,
        [head.method.as_str(), uri.path(), uri.query().unwrap_or_default()]
            .map(str::as_bytes)
            .into_iter()
            .chain([content]),
    )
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
