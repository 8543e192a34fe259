//! Converts between actix-web's types and those of `http` 1, which it does not use.

use std::pin::Pin;
use std::task::{Context, Poll, ready};

use actix_web::HttpResponse;
use actix_web::body::{BodySize, BoxBody, MessageBody};
use actix_web::dev::{Payload, ServiceRequest};
use actix_web::error::PayloadError;
use actix_web::http::header::{HeaderName, HeaderValue};
use actix_web::http::{StatusCode, Version};
use bytes::Bytes;
use futures_util::StreamExt;
use http::request::Parts;
use http_body::{Body, Frame, SizeHint};
use onceward::{BoxError, Verdict};

use crate::response::ResponseBody;
use crate::route::key_space::MatchedRoute;
use crate::wire::{PollFrame, Problem};

pub(super) fn request_head(request: &ServiceRequest) -> http::Result<Parts> {
    let version = match request.version() {
        Version::HTTP_10 => http::Version::HTTP_10,
        Version::HTTP_2 => http::Version::HTTP_2,
        _ => http::Version::HTTP_11,
    };
    // In HTTP/2 the host is in the URI.
    let target = request.uri().to_string();
    let mut head = http::Request::builder().method(request.method().as_str()).uri(target).version(version);
    for (name, value) in request.headers() {
        head = head.header(name.as_str(), value.as_bytes());
    }
    if let Some(pattern) = request.match_pattern() {
        head = head.extension(MatchedRoute(pattern));
    }
    Ok(head.body(())?.into_parts().0)
}

pub(super) fn response<B>(head: &HttpResponse<()>, body: B) -> http::Result<http::Response<B>> {
    let mut response = http::Response::builder().status(head.status().as_u16());
    for (name, value) in head.headers() {
        response = response.header(name.as_str(), value.as_bytes());
    }
    if let Some(verdict) = head.extensions().get::<Verdict>() {
        response = response.extension(*verdict);
    }
    if let Some(problem) = head.extensions().get::<Problem>() {
        response = response.extension(problem.clone());
    }
    response.body(body)
}

pub(super) fn response_head<B>(response: &http::Response<B>) -> Result<HttpResponse<()>, BoxError> {
    let mut head = HttpResponse::with_body(StatusCode::from_u16(response.status().as_u16())?, ());
    for (name, value) in response.headers() {
        let value = HeaderValue::from_bytes(value.as_bytes())?;
        head.headers_mut().append(HeaderName::from_bytes(name.as_ref())?, value);
    }
    if let Some(problem) = response.extensions().get::<Problem>() {
        head.extensions_mut().insert(problem.clone());
    }
    Ok(head)
}

/// A request's body.
pub(super) struct Incoming(pub(super) Payload);

impl Body for Incoming {
    type Data = Bytes;
    type Error = PayloadError;

    fn poll_frame(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> PollFrame<PayloadError> {
        self.0.poll_next_unpin(context).map_ok(Frame::data)
    }
}

/// A handler's body.
pub(super) struct FromActix(pub(super) BoxBody);

impl Body for FromActix {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> PollFrame<BoxError> {
        // Its errors can't cross threads.
        self.0.as_pin_mut().poll_next(context).map_ok(Frame::data).map_err(|error| error.to_string().into())
    }

    fn size_hint(&self) -> SizeHint {
        match self.0.size() {
            BodySize::None => SizeHint::with_exact(0),
            BodySize::Sized(length) => SizeHint::with_exact(length),
            BodySize::Stream => SizeHint::new(),
        }
    }
}

/// The client's body. actix-web sends no trailers.
pub(super) struct ToActix {
    pub(super) body: ResponseBody<FromActix>,
    pub(super) size: BodySize,
}

impl MessageBody for ToActix {
    type Error = Box<dyn std::error::Error>;

    fn size(&self) -> BodySize {
        self.size
    }

    fn poll_next(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<Result<Bytes, Self::Error>>> {
        let frame =
            ready!(Pin::new(&mut self.body).poll_frame(context).map_err(|error| error as Self::Error)?);
        Poll::Ready(frame.and_then(|frame| frame.into_data().ok()).map(Ok))
    }
}
