//! One request in the leased mode, for any framework.

use std::panic::AssertUnwindSafe;
use std::pin::pin;
use std::time::Duration;

use bytes::Bytes;
use futures_util::FutureExt;
use http::request::Parts;
use http::{Request, Response, StatusCode};
use http_body::Body;
use onceward::raw::{Ended, Ending, Performed, Run, Subject};
use onceward::{Attempt, BoxError};
use tokio::time::timeout;

use crate::budget::Account;
use crate::guard::{Guard, Route};
use crate::request::{Intake, take_in};
use crate::response::{Recorded, Tail, leased, passed_on, record};
use crate::{Code, Problem, RequestBody, ResponseBody};

/// How long a handler that has timed out may still give its result. After that it is dropped.
const LATE_RESULT_TIMEOUT: Duration = Duration::from_secs(600);

pub(crate) type Answer<Out, E> = Result<Response<ResponseBody<Out>>, E>;

/// What the client has yet to get once the key's ending is recorded.
enum Rest<Out, E> {
    Whole(Answer<Out, E>),
    Tail(Box<Tail>),
}

/// Answers a request that [`Guard::may_guard`] chose, by calling `reply` once. After a timeout and for a stream, that
/// happens while the work goes on. The caller must see the future to its end, also if the client leaves.
pub(crate) async fn serve<In, Out, E, Fut>(
    guard: &Guard,
    head: Parts,
    body: In,
    handler: impl FnOnce(Request<RequestBody<In>>) -> Fut,
    reply: impl FnOnce(Answer<Out, E>),
) where
    In: Body<Data = Bytes, Error: Into<BoxError>> + Unpin,
    Out: Body<Data = Bytes, Error: Into<BoxError>> + Unpin,
    Fut: Future<Output = Result<Response<Out>, E>>,
{
    let route = guard.route_of(&head);
    let keyed = match take_in(guard, route, head, body).await {
        Intake::Keyed(keyed) => keyed,
        Intake::Keyless(request) => return reply(Box::pin(handler(request)).await.map(passed_on)),
        Intake::Refused(response) => return reply(Ok(response.map(ResponseBody::whole))),
    };
    let mut reply = Reply(Some(reply));
    let account = Account::open(&guard.budget, keyed.request().route);
    let running = route.operation.run(leased(&account), keyed, |keyed, (), attempt| {
        let (request, charge) = keyed.into_request(&attempt);
        let handling = async move {
            let _charge = charge;
            handler(request).await
        };
        perform(&account, route, attempt, handling, &mut reply).map(|(ending, answer)| Performed {
            ending,
            unit: Some(()),
            answer,
        })
    });
    let answer = match running.await {
        Run::Replayed(keyed, stored) => Ok(keyed.replay(&stored)),
        Run::Refused(keyed, error) => Ok(keyed.refusal(error).map(ResponseBody::whole)),
        Run::Ran(Rest::Whole(Ok(response)), Ok(Ended::Unknown))
            if response.extensions().get().is_some_and(Problem::is_refusal) =>
        {
            Ok(unknown(route, "a call that the handler made was refused", StatusCode::INTERNAL_SERVER_ERROR))
        }
        Run::Ran(Rest::Whole(answer), _) => answer,
        Run::Ran(Rest::Tail(tail), _) => return Box::pin(tail.send()).await,
    };
    reply.send(answer);
}

/// Runs the handler, and records its response.
async fn perform<Out, E>(
    account: &Account,
    route: &Route,
    attempt: Attempt,
    handling: impl Future<Output = Result<Response<Out>, E>>,
    reply: &mut Reply<impl FnOnce(Answer<Out, E>)>,
) -> (Ending, Rest<Out, E>)
where
    Out: Body<Data = Bytes, Error: Into<BoxError>> + Unpin,
{
    let late = || Ok(unknown(route, "the handler gave no answer in time", StatusCode::GATEWAY_TIMEOUT));
    let mut handling = pin!(AssertUnwindSafe(handling).catch_unwind());
    let mut handled = match route.handler_timeout {
        Some(limit) => timeout(limit, &mut handling).await,
        None => Ok(handling.as_mut().await),
    };
    if handled.is_err() {
        // The handler is still polled meanwhile, since it may hold what the store's write waits for.
        let giving_up = Box::pin(attempt.end_lease()).map(|()| reply.send(late()));
        let limit = LATE_RESULT_TIMEOUT.max(route.settings().timeout);
        handled = Box::pin(futures_util::future::join(giving_up, timeout(limit, handling))).await.1;
    }
    let answer = match handled {
        Ok(Ok(Ok(response))) => {
            return match record(account, route, response).await {
                Recorded::Whole(ending, response) => (ending, Rest::Whole(Ok(response))),
                Recorded::Streaming(response, stream) => {
                    reply.send(Ok(response));
                    let (ending, tail) = Box::pin(stream.run(attempt)).await;
                    (ending, Rest::Tail(Box::new(tail)))
                }
            };
        }
        // An error that is no response, such as a middleware's timeout, is not the application's word.
        Ok(Ok(Err(error))) => Err(error),
        Ok(Err(_panic)) => Ok(unknown(route, "the handler panicked", StatusCode::INTERNAL_SERVER_ERROR)),
        Err(_elapsed) => late(),
    };
    (Ending::Unknown(None), Rest::Whole(answer))
}

fn unknown<Out>(route: &Route, cause: &str, status: StatusCode) -> Response<ResponseBody<Out>> {
    let detail =
        format!("{cause}, and the request may have had its effect; do not repeat it under a new key");
    Problem::new(Code::OutcomeUnknown, detail).with_status(status).render(route).map(ResponseBody::whole)
}

/// The way to the client, which gets only the first answer.
struct Reply<F>(Option<F>);

impl<F> Reply<F> {
    fn send<T>(&mut self, answer: T)
    where
        F: FnOnce(T),
    {
        if let Some(reply) = self.0.take() {
            reply(answer);
        }
    }
}
