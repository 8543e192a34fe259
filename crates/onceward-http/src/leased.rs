//! One request in the leased mode, for any framework.

use std::panic::AssertUnwindSafe;

use bytes::Bytes;
use futures_util::FutureExt;
use http::request::Parts;
use http::{Request, Response};
use http_body::Body;
use onceward::BoxError;
use onceward::raw::{Ending, Start};

use crate::guard::Guard;
use crate::request::{Intake, take_in};
use crate::response::{Stream, passed_on, record};
use crate::{Code, Problem, RequestBody, ResponseBody};

/// Answers a request that [`Guard::may_guard`] chose. The caller must see the future to its end, also if the client
/// leaves, and then run the [`Stream`], if there is one, on a task of its own.
pub(crate) async fn serve<In, Out, E, Fut>(
    guard: &Guard,
    head: Parts,
    body: In,
    handler: impl FnOnce(Request<RequestBody<In>>) -> Fut,
) -> Result<(Response<ResponseBody<Out>>, Option<Box<Stream<Out>>>), E>
where
    In: Body<Data = Bytes, Error: Into<BoxError>> + Unpin,
    Out: Body<Data = Bytes, Error: Into<BoxError>> + Unpin,
    Fut: Future<Output = Result<Response<Out>, E>>,
{
    let route = guard.route_of(&head);
    let own = |response: Response<Bytes>| Ok((response.map(ResponseBody::whole), None));
    let keyed = match take_in(guard, route, head, body).await {
        Intake::Keyed(keyed) => keyed,
        Intake::Keyless(request) => return Ok((passed_on(Box::pin(handler(request)).await?), None)),
        Intake::Refused(response) => return own(response),
    };
    let start = route.operation.begin(&keyed.request(&keyed.comparison())).await;
    let lease = match start {
        Ok(Start::Run(lease)) => lease,
        Ok(Start::Replay(stored)) => return Ok((keyed.replay(&stored), None)),
        Err(error) => return own(keyed.refusal(error)),
    };
    let (request, _charge) = keyed.into_request(lease.attempt());
    let work = AssertUnwindSafe(async { handler(request).await }).catch_unwind();
    match lease.attempt().perform(work).await {
        Ok(Ok(response)) => Ok(record(guard, route, lease, response).await),
        // An error that is no response, such as a middleware's timeout, is not the application's word.
        Ok(Err(error)) => {
            lease.end(Ending::Unknown).await;
            Err(error)
        }
        Err(_panic) => {
            lease.end(Ending::Unknown).await;
            let detail = "the handler panicked, and the request may have had its effect; do not repeat it under a new key";
            own(Problem::new(Code::OutcomeUnknown, detail).render(route))
        }
    }
}
