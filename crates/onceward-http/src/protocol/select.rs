//! Chooses a request's protocol. A new protocol is added here.

use http::HeaderMap;
use http::request::Parts;
use onceward::policy::PolicyError;

use super::grpc;
use super::http::Http;
use super::interface::Protocol;

pub(crate) struct Protocols(grpc::Methods);

impl Protocols {
    pub(crate) fn new(descriptors: &[Vec<u8>]) -> Result<Self, PolicyError> {
        grpc::Methods::new(descriptors).map(Self).map_err(|problem| PolicyError::new("descriptors", problem))
    }

    pub(crate) fn select(&self, head: &Parts) -> &dyn Protocol {
        self.0.find(head).map_or(&Http, |call| call)
    }
}

// A response that an operator or a recover hook supplies has no request to select by, so the next two go by its headers.

/// Whether these headers or trailers report a failure that the HTTP status does not show.
pub(crate) fn reports_failure(fields: &HeaderMap) -> bool {
    grpc::status::of(fields).is_failure
}

/// Takes out the headers that the response's protocol sends as trailers.
pub(crate) fn take_trailers(headers: &mut HeaderMap) -> Option<HeaderMap> {
    grpc::is_grpc(headers).then(|| grpc::status::split_off_trailers(headers))
}
