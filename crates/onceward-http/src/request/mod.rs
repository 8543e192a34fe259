//! From a request to what the engine needs: its key, its caller and its fingerprint.

mod body;
mod caller;
mod fingerprint;
mod form;
mod key;
mod keyed;
mod media;

use bytes::Bytes;
use http::request::Parts;
use http::{Request, Response};
use http_body::Body;
use onceward::BoxError;
use onceward::policy::EmptyBody;

pub use self::body::RequestBody;
use self::body::{Buffered, read};
pub(crate) use self::fingerprint::Fingerprinter;
pub(crate) use self::keyed::Keyed;
pub(crate) use self::media::{Media, essence};
use crate::guard::{Guard, KeyFrom, Route};
use crate::{Attempt, Code, Problem};

pub(crate) enum Intake<'a, B> {
    Keyed(Keyed<'a>),
    Keyless(Request<RequestBody<B>>),
    Refused(Response<Bytes>),
}

/// Checks a request in this order: key, scope, size, empty body.
pub(crate) async fn take_in<'a, B>(
    guard: &'a Guard,
    route: &'a Route,
    head: Parts,
    mut body: B,
) -> Intake<'a, B>
where
    B: Body<Data = Bytes, Error: Into<BoxError>> + Unpin,
{
    let refuse = |problem: Problem| Intake::Refused(problem.render(route));
    if head.extensions.get::<Attempt>().is_some() {
        return refuse(Problem::misconfigured(
            "two idempotency layers wrap this route, so nothing ran; remove one",
        ));
    }
    let method = guard.method_of(route, &head);
    let key_is_in_body = match (method, &route.key) {
        (Some(method), _) => match method.has_key_in_message(route, &head) {
            Ok(in_message) => in_message,
            Err(problem) => return refuse(problem),
        },
        (None, KeyFrom::Header(_)) => false,
        (None, KeyFrom::Field(_)) => Media::of(&head.headers).has_fields(),
        (None, KeyFrom::Hook(_)) => true,
    };
    let mut buffered = None;
    if key_is_in_body {
        match Box::pin(read(guard, route, &head, &mut body)).await {
            Ok(body) => buffered = Some(body),
            Err(problem) => return refuse(problem),
        }
    }
    let key = match key::find(route, &head, buffered.as_ref()).await {
        Ok(Some(key)) => key,
        Ok(None) if method.map_or(route.key_required, |method| method.requires_key(route)) => {
            return refuse(key::missing(route));
        }
        Ok(None) => {
            let body = buffered.map_or(RequestBody::streamed(body), Buffered::into_charged_body);
            return Intake::Keyless(Request::from_parts(head, body));
        }
        Err(problem) => return refuse(problem),
    };
    if let Some(Err(problem)) = method.map(|method| method.admit_key(route)) {
        return refuse(problem);
    }
    let scope = match caller::scope(route, &head).await {
        Ok(scope) => scope,
        Err(response) => return Intake::Refused(*response),
    };
    let body = match buffered {
        Some(body) => body,
        None => match read(guard, route, &head, &mut body).await {
            Ok(body) => body,
            Err(problem) => return refuse(problem),
        },
    };
    if body.content().is_empty() && route.settings().fingerprint.empty_body == EmptyBody::Reject {
        return refuse(Problem::new(Code::BodyEmpty, "this request needs a body; nothing ran"));
    }
    let credentials = if scope.is_none() { caller::credentials(route, &head.headers) } else { Vec::new() };
    let fingerprint = guard.fingerprinter.fingerprint(route, &head, &body).await;
    Intake::Keyed(Keyed::new(guard, route, head, body, key, (scope, credentials), fingerprint))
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
