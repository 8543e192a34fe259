//! The leased mode: runs the handler under a lease, and stores its response afterwards.

use std::panic::AssertUnwindSafe;
use std::pin::pin;
use std::time::Duration;

use futures_util::FutureExt;
use http::header::AUTHORIZATION;
use http::request::Parts;
use http::{Request, Response, StatusCode};
use onceward::policy::Code;
use onceward::raw::{self, Ended, Ending, Performed, Subject};
use tokio::time::timeout;

use super::serve::{Answer, Flow, Served};
use crate::protocol::Endpoint;
use crate::response::{Recorded, ResponseBody, StreamEnd, leased_mode, passed_on, record};
use crate::wire::{ByteBody, Problem, RequestBody, ResponseBudget};

/// How long a handler that has timed out may still give its result. After that it is dropped.
const LATE_RESULT_TIMEOUT: Duration = Duration::from_secs(600);

/// What the client has yet to get once the key's ending is recorded.
enum Unsent<Out, E> {
    Full(Answer<Out, E>),
    StreamEnd(Box<StreamEnd>),
}

/// Answers a request that [`Flow::may_guard`] chose, by calling `reply` once. After a timeout and for a stream, that
/// happens while the work goes on. The caller must see the future to its end, also if the client leaves.
pub(crate) async fn serve_leased<In: ByteBody, Out: ByteBody, E, Fut>(
    flow: &Flow,
    head: Parts,
    body: In,
    handler: impl FnOnce(Request<RequestBody<In>>) -> Fut,
    reply: impl FnOnce(Answer<Out, E>),
) where
    Fut: Future<Output = Result<Response<Out>, E>>,
{
    let (endpoint, mut reply) = (flow.endpoint(&head), Reply(Some(reply)));
    let early_reply = &mut reply;
    let served = flow.serve(endpoint, (head, body), handler, |request, handler| async move {
        let raw::Request { route, scope, .. } = request.request();
        let caller = scope.or_else(|| request.head.headers.get(AUTHORIZATION).map(|value| value.as_bytes()));
        let budget = &ResponseBudget::new(endpoint.budget, route, caller.unwrap_or_default());
        let running = endpoint.route.operation.run(leased_mode(budget), request, |request, (), attempt| {
            let (request, charge) = request.into_request(&attempt);
            let handling = async move {
                let _charge = charge;
                handler(request).await
            };
            let performing = perform(endpoint, budget, attempt, handling, early_reply);
            performing.map(|(ending, answer)| Performed { ending, unit: Some(()), answer })
        });
        running.await
    });
    let answer = match served.await {
        Served::Keyless(request, handler) => Box::pin(handler(request)).await.map(passed_on),
        Served::Answered(response) => Ok(response),
        Served::Ran(Unsent::Full(Ok(response)), Ok(Ended::Unknown))
            if response.extensions().get::<Problem>().is_some_and(|problem| problem.is_refusal) =>
        {
            let cause = "a call that the handler made was refused";
            Ok(unknown(endpoint, cause, StatusCode::INTERNAL_SERVER_ERROR))
        }
        Served::Ran(Unsent::Full(answer), _) => answer,
        Served::Ran(Unsent::StreamEnd(end), _) => return Box::pin(end.send()).await,
    };
    reply.send(answer);
}

/// Runs the handler, and records its response.
async fn perform<Out: ByteBody, E>(
    endpoint: Endpoint<'_>,
    budget: &ResponseBudget,
    attempt: onceward::Attempt,
    handling: impl Future<Output = Result<Response<Out>, E>>,
    reply: &mut Reply<impl FnOnce(Answer<Out, E>)>,
) -> (Ending, Unsent<Out, E>) {
    let late = || Ok(unknown(endpoint, "the handler gave no answer in time", StatusCode::GATEWAY_TIMEOUT));
    let mut handling = pin!(AssertUnwindSafe(handling).catch_unwind());
    let mut handled = match endpoint.route.handler_timeout {
        Some(limit) => timeout(limit, &mut handling).await,
        None => Ok(handling.as_mut().await),
    };
    if handled.is_err() {
        // The handler is still polled meanwhile, since it may own a connection or lock that the store's write waits for.
        let giving_up = Box::pin(attempt.end_lease()).map(|()| reply.send(late()));
        let limit = LATE_RESULT_TIMEOUT.max(endpoint.route.settings().timeout);
        handled = Box::pin(futures_util::future::join(giving_up, timeout(limit, handling))).await.1;
    }
    let answer = match handled {
        Ok(Ok(Ok(response))) => {
            return match record(endpoint, budget, response).await {
                Recorded::Full(ending, response) => (ending, Unsent::Full(Ok(response))),
                Recorded::Streaming(response, stream) => {
                    reply.send(Ok(response));
                    let (ending, end) = Box::pin(stream.run(attempt)).await;
                    (ending, Unsent::StreamEnd(Box::new(end)))
                }
            };
        }
        // An error that is no response, such as a middleware's timeout, does not say what the application did.
        Ok(Ok(Err(error))) => Err(error),
        Ok(Err(_panic)) => Ok(unknown(endpoint, "the handler panicked", StatusCode::INTERNAL_SERVER_ERROR)),
        Err(_elapsed) => late(),
    };
    (Ending::Unknown(None), Unsent::Full(answer))
}

fn unknown<Out>(endpoint: Endpoint, cause: &str, status: StatusCode) -> Response<ResponseBody<Out>> {
    let detail =
        format!("{cause}, and the request may have had its effect; do not repeat it under a new key");
    endpoint.render(Problem::new(Code::OutcomeUnknown, detail).with_status(status))
}

/// Sends the first answer to the client, and drops any later one.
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
