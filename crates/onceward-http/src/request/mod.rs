//! From a request to what the engine needs: its key, its caller and its fingerprint.

mod body;
mod fingerprint;
mod form;
mod inlet;
mod key;
mod key_field;
mod keyed;
mod media;
mod placement;
mod scope;
mod stated;

use bytes::Bytes;
use http::request::Parts;
use http::{Request, Response};
use http_body::Body;
use onceward::BoxError;
use onceward::policy::EmptyBody;

use self::body::Buffered;
pub use self::body::RequestBody;
pub(crate) use self::fingerprint::Fingerprinter;
pub(crate) use self::form::Fields;
use self::inlet::Inlet;
pub(crate) use self::keyed::Keyed;
pub(crate) use self::media::{Media, essence};
pub(crate) use self::placement::check_routes;
use crate::compression::codings;
use crate::guard::{Guard, KeyFrom, Route};
use crate::headers::check_host;
use crate::{Attempt, Code, Problem};

#[expect(clippy::large_enum_variant, reason = "the large one is the usual one")]
pub(crate) enum Intake<'a, B> {
    Keyed(Keyed<'a>),
    Keyless(Request<RequestBody<B>>),
    Refused(Response<Bytes>),
}

/// A request that has passed its checks.
enum Checked {
    Keyed {
        key: String,
        scope: Option<Bytes>,
        body: Buffered,
    },
    /// With its body, if that had to be read to tell.
    Keyless(Option<Buffered>),
}

enum Refused {
    Problem(Problem),
    /// By the application, when asked who the caller is.
    Response(Box<Response<Bytes>>),
}

impl Refused {
    fn render(self, route: &Route) -> Response<Bytes> {
        match self {
            Self::Problem(problem) => problem.render(route),
            Self::Response(response) => *response,
        }
    }
}

impl From<Problem> for Refused {
    fn from(problem: Problem) -> Self {
        Self::Problem(problem)
    }
}

pub(crate) async fn take_in<'a, B>(guard: &'a Guard, route: &'a Route, head: Parts, body: B) -> Intake<'a, B>
where
    B: Body<Data = Bytes, Error: Into<BoxError>> + Unpin,
{
    let mut inlet = Inlet::new(body);
    let response = match check(guard, route, &head, &mut inlet).await {
        Ok(Checked::Keyed { key, scope, body }) => {
            let digests = guard.fingerprinter.fingerprint(route, &head, &body, &key).await;
            let mut keyed = Keyed::new(guard, route, head, body, key, scope, digests);
            return match keyed.place().await {
                Ok(()) => Intake::Keyed(keyed),
                Err(refused) => Intake::Refused(refused.render(route)),
            };
        }
        Ok(Checked::Keyless(buffered)) => {
            let body = buffered.map_or_else(|| inlet.into_unread(), Buffered::into_charged_body);
            return Intake::Keyless(Request::from_parts(head, body));
        }
        Err(refused) => refused.render(route),
    };
    Box::pin(inlet.discard(&head)).await;
    Intake::Refused(response)
}

/// Checks a request in this order: key, scope, size, empty body.
async fn check<B>(
    guard: &Guard,
    route: &Route,
    head: &Parts,
    inlet: &mut Inlet<B>,
) -> Result<Checked, Refused>
where
    B: Body<Data = Bytes, Error: Into<BoxError>> + Unpin,
{
    if head.extensions.get::<Attempt>().is_some() {
        return Err(Problem::misconfigured(
            "two idempotency layers wrap this route, so nothing ran; remove one",
        )
        .into());
    }
    let method = guard.method_of(route, head);
    let key_is_in_body = match (method, &route.key) {
        (Some(method), _) => method.has_key_in_message(route, head)?,
        (None, KeyFrom::Header(_) | KeyFrom::Query(_)) => false,
        (None, KeyFrom::Field(_)) => {
            Media::of(&head.headers).has_fields()
                || !codings(&head.headers).is_empty()
                || Box::pin(inlet.may_have_fields(route)).await?
        }
        (None, KeyFrom::Hook(_)) => true,
    };
    let buffered = if key_is_in_body { Some(Box::pin(inlet.read(guard, route, head)).await?) } else { None };
    let Some(key) = key::find(route, head, buffered.as_ref()).await? else {
        let is_required = method.map_or(route.key_required, |method| method.requires_key(route));
        return if is_required { Err(key::missing(route).into()) } else { Ok(Checked::Keyless(buffered)) };
    };
    if let Some(method) = method {
        method.admit_key(route)?;
    }
    // A request that a test makes by hand has no host.
    check_host(head, false)?;
    let scope = match &route.scope {
        Some(source) => Some(scope::find(source, head).await?),
        None => None,
    };
    let body = match buffered {
        Some(body) => body,
        None => inlet.read(guard, route, head).await?,
    };
    if body.content().is_empty() && route.settings().fingerprint.empty_body == EmptyBody::Reject {
        return Err(Problem::new(Code::BodyEmpty, "this request needs a body; nothing ran").into());
    }
    Ok(Checked::Keyed { key, scope, body })
}

/// Runs work on a large body off the runtime's threads. Few run at once, since each takes memory beside the body.
pub(crate) async fn off_thread<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> T {
    static TURNS: std::sync::LazyLock<tokio::sync::Semaphore> = std::sync::LazyLock::new(|| {
        tokio::sync::Semaphore::new(
            std::thread::available_parallelism().map_or(1, |cores| cores.get().div_ceil(2)),
        )
    });
    let _turn = TURNS.acquire().await;
    match tokio::task::spawn_blocking(work).await.map_err(tokio::task::JoinError::try_into_panic) {
        Ok(value) => value,
        Err(Ok(panic)) => std::panic::resume_unwind(panic),
        // The runtime is shutting down, and drops this task next.
        Err(Err(_)) => std::future::pending().await,
    }
}
