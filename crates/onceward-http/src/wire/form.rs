//! The fields of a query, a form or a multipart body, as bytes: decoding them as text would make `%FF` equal `%FE`.

use std::convert::Infallible;

use bytes::Bytes;
use futures_util::FutureExt;
use http::request::Parts;
use http::{HeaderValue, header};

use super::headers::original_uri;

/// Percent-decoded fields in one buffer, since a body can have millions.
pub(crate) struct Fields {
    decoded: Vec<u8>,
    /// Where each field's name starts, where its value starts, and where that ends.
    spans: Vec<[u32; 3]>,
}

impl Fields {
    pub(crate) fn of_query(request: &Parts) -> Self {
        Self::parse(original_uri(request).query().unwrap_or_default().as_bytes())
    }

    pub(crate) fn parse(encoded: &[u8]) -> Self {
        let mut fields = Self { decoded: Vec::with_capacity(encoded.len()), spans: Vec::new() };
        for field in encoded.split(|byte| *byte == b'&').filter(|field| !field.is_empty()) {
            let mut halves = field.splitn(2, |byte| *byte == b'=');
            let start = fields.decoded.len() as u32;
            let span = [start, fields.decode(halves.next()), fields.decode(halves.next())];
            fields.spans.push(span);
        }
        fields
    }

    /// Appends the text decoded, and says where it ends.
    fn decode(&mut self, text: Option<&[u8]>) -> u32 {
        for (index, word) in text.unwrap_or_default().split(|byte| *byte == b'+').enumerate() {
            if index > 0 {
                self.decoded.push(b' ');
            }
            self.decoded.extend_from_slice(&std::borrow::Cow::from(percent_encoding::percent_decode(word)));
        }
        self.decoded.len() as u32
    }

    /// Sorts by name. Fields of one name keep their order, which may mean something.
    pub(crate) fn sorted(mut self) -> Self {
        self.spans.sort_by_key(|&[start, middle, _]| &self.decoded[start as usize..middle as usize]);
        self
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = (&[u8], &[u8])> {
        let slice = |from: u32, to: u32| &self.decoded[from as usize..to as usize];
        self.spans.iter().map(move |&[start, middle, end]| (slice(start, middle), slice(middle, end)))
    }
}

pub(crate) struct Part {
    pub(crate) name: Option<String>,
    pub(crate) file_name: Option<String>,
    /// The whole `Content-Disposition`, where those two do not say all that it does.
    pub(crate) disposition: Option<HeaderValue>,
    pub(crate) content_type: Option<HeaderValue>,
    pub(crate) bytes: Bytes,
}

/// Calls `each` for the parts in order, or gives `None` if the body is malformed.
pub(crate) fn for_each_part(body: &Bytes, boundary: &str, mut each: impl FnMut(Part)) -> Option<()> {
    let whole = futures_util::stream::iter([Ok::<_, Infallible>(body.clone())]);
    let mut multipart = multer::Multipart::new(whole, boundary);
    // The body is all there, so the parser never has to wait.
    while let Some(field) = multipart.next_field().now_or_never()?.ok()? {
        let header = |name| field.headers().get(name).cloned();
        let (name, file_name) = (field.name().map(String::from), field.file_name().map(String::from));
        let parameters = usize::from(name.is_some()) + usize::from(file_name.is_some());
        let disposition = header(header::CONTENT_DISPOSITION)
            .filter(|value| value.as_bytes().iter().filter(|byte| **byte == b'=').count() != parameters);
        let content_type = header(header::CONTENT_TYPE);
        each(Part { name, file_name, disposition, content_type, bytes: field.bytes().now_or_never()?.ok()? });
    }
    Some(())
}
