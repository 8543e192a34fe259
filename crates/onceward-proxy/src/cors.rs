//! Lets browsers on configured origins read the proxy's own answers and its replay marker.

use anyhow::{Context, ensure};
use http::header::{self, HeaderMap, HeaderValue};
use http::{Response, Uri};
use onceward_http::Problem;
use onceward_http::headers::IDEMPOTENT_REPLAYED;

const ANY: HeaderValue = HeaderValue::from_static("*");

pub(crate) struct Cors(Vec<HeaderValue>);

impl Cors {
    pub(crate) fn new(origins: &[String]) -> anyhow::Result<Self> {
        let parse = |text: &String| {
            if text == "*" {
                return Ok(ANY);
            }
            let remedy = || {
                format!("cors_origins: {text:?} is not an origin; write it as https://app.example.com or *")
            };
            let uri: Uri = text.to_ascii_lowercase().parse().with_context(remedy)?;
            let (scheme, host) = uri.scheme_str().zip(uri.host()).with_context(remedy)?;
            ensure!(uri.path_and_query().is_none_or(|rest| rest == "/") && !host.contains('*'), remedy());
            // A browser omits the scheme's default port.
            let port = uri.port_u16().filter(|port| !matches!((scheme, port), ("http", 80) | ("https", 443)));
            Ok(format!("{scheme}://{host}{}", port.map(|port| format!(":{port}")).unwrap_or_default())
                .try_into()?)
        };
        origins.iter().map(parse).collect::<anyhow::Result<_>>().map(Self)
    }

    /// What to answer in `Access-Control-Allow-Origin`, if the request's origin is configured.
    pub(crate) fn allowed_origin(&self, request: &HeaderMap) -> Option<HeaderValue> {
        self.0.first()?;
        let origin = request.get(header::ORIGIN)?;
        [origin, &ANY].into_iter().find(|allowed| self.0.contains(allowed)).cloned()
    }
}

/// Adds CORS headers to replays and to the proxy's own answers. Fresh responses and preflights are left to the upstream.
pub(crate) fn expose<B>(mut response: Response<B>, origin: Option<HeaderValue>) -> Response<B> {
    let Some(origin) = origin else { return response };
    let is_own = response.extensions().get::<Problem>().is_some();
    let headers = response.headers_mut();
    if !is_own && !headers.contains_key(IDEMPOTENT_REPLAYED) {
        return response;
    }
    let exposed = HeaderValue::from_static("Idempotent-Replayed, Retry-After, Stripe-Should-Retry");
    headers.append(header::ACCESS_CONTROL_EXPOSE_HEADERS, exposed);
    if origin != ANY {
        headers.insert(header::ACCESS_CONTROL_ALLOW_CREDENTIALS, HeaderValue::from_static("true"));
        headers.append(header::VARY, HeaderValue::from_static("Origin"));
        // A replay carries the first caller's origin, which may differ from this one.
        headers.insert(header::ACCESS_CONTROL_ALLOW_ORIGIN, origin);
    } else {
        headers.entry(header::ACCESS_CONTROL_ALLOW_ORIGIN).or_insert(origin);
    }
    response
}
