//! The transactional mode: a request's record commits with its handler's writes.

use std::panic::AssertUnwindSafe;
use std::pin::pin;

use futures_util::FutureExt;
use http::request::Parts;
use http::{Request, Response};
use onceward::policy::Code;
use onceward::raw::{self, Ending, OnDatabase, Performed};
use onceward::store::Database;
use onceward::{Doubt, Error};
use tokio::time::timeout;

use super::serve::{Answer, Served};
use super::tx::{TxFlow, TxSlot};
use crate::protocol::Endpoint;
use crate::response::{BodyEvent, Recording, ResponseBody, passed_on};
use crate::wire::{ByteBody, Charge, Problem, RequestBody};

impl<D: Database> TxFlow<D> {
    pub(crate) async fn serve<In: ByteBody, Out: ByteBody, E, Fut>(
        &self,
        head: Parts,
        body: In,
        may_guard: bool,
        handler: impl FnOnce(Request<RequestBody<In>>) -> Fut,
    ) -> Answer<Out, E>
    where
        Fut: Future<Output = Result<Response<Out>, E>>,
    {
        let endpoint = self.flow.endpoint(&head);
        let served = if may_guard {
            let serving = self.flow.serve(endpoint, (head, body), handler, |request, handler| {
                endpoint.route.operation.run(
                    OnDatabase(&self.database),
                    request,
                    move |request, transaction, attempt| async move {
                        let (request, _charge) = request.into_request(&attempt);
                        self.perform(endpoint, request, Some(transaction), handler).await
                    },
                )
            });
            serving.await
        } else {
            Served::Keyless(Request::from_parts(head, RequestBody::streamed(body)), handler)
        };
        let (answer, ended) = match served {
            Served::Answered(response) => return Ok(response),
            Served::Ran(answer, ended) => (answer, ended.map(drop).map_err(Problem::from)),
            Served::Keyless(request, handler) => {
                let Performed { ending, unit, answer } = self.perform(endpoint, request, None, handler).await;
                (answer, end_keyless::<D>(unit, ending).await)
            }
        };
        ended.map_or_else(|problem| Ok(endpoint.render(problem)), |()| answer)
    }

    /// Lends the transaction to the handler, and buffers a response that will be kept.
    async fn perform<In, Out: ByteBody, E, Fut>(
        &self,
        endpoint: Endpoint<'_>,
        mut request: Request<RequestBody<In>>,
        transaction: Option<D::Transaction>,
        handler: impl FnOnce(Request<RequestBody<In>>) -> Fut,
    ) -> Performed<D::Transaction, Answer<Out, E>>
    where
        Fut: Future<Output = Result<Response<Out>, E>>,
    {
        let slot = TxSlot::new(self, transaction);
        request.extensions_mut().insert(slot.clone());
        let handled = {
            let mut handling = pin!(AssertUnwindSafe(async { handler(request).await }).catch_unwind());
            loop {
                match timeout(endpoint.route.settings().timeout, &mut handling).await {
                    Ok(handled) => break handled.map_err(|_panic| rolled_back("the handler panicked")),
                    // A request with no transaction blocks no other, so it may take longer.
                    Err(_) if slot.is_unused() => {}
                    Err(_) => break Err(rolled_back("the handler gave no answer in time")),
                }
            }
        };
        let concluded = match handled {
            Ok(Ok(response)) if slot.is_unused() => Ok((Ending::Release, Ok(passed_on(response)))),
            Ok(Ok(response)) => {
                buffer(endpoint, response).await.map(|(ending, response)| (ending, Ok(response)))
            }
            Ok(Err(error)) => Ok((Ending::Release, Err(error))),
            Err(problem) => Err(problem),
        };
        let (unit, concluded) = match (slot.take(), concluded) {
            (Err(problem), Ok((Ending::Keep(_) | Ending::KeepFailure(_), _))) => (None, Err(problem)),
            (unit, concluded) => (unit.ok().flatten(), concluded),
        };
        let (ending, answer) =
            concluded.unwrap_or_else(|problem| (Ending::Release, Ok(endpoint.render(problem))));
        Performed { ending, unit, answer }
    }
}

async fn buffer<Out: ByteBody>(
    endpoint: Endpoint<'_>,
    response: Response<Out>,
) -> Result<(Ending, Response<ResponseBody<Out>>), Problem> {
    let (mut head, mut body) = response.into_parts();
    let mut recording = Recording::start(endpoint, Charge::new(endpoint.budget), &mut head, &body);
    if !recording.may_be_kept() {
        return Ok((Ending::Release, passed_on(Response::from_parts(head, body))));
    }
    let buffering = async {
        loop {
            match recording.next(&mut body).await {
                BodyEvent::Data(data) => {
                    recording.push(data).then_some(()).ok_or_else(Problem::over_budget)?
                }
                BodyEvent::End => return Ok(()),
                BodyEvent::Broken(_) => return Err(rolled_back("the response's body broke")),
            }
            tokio::task::coop::consume_budget().await;
        }
    };
    let buffered = timeout(endpoint.route.settings().timeout, buffering).await;
    buffered.unwrap_or_else(|_| Err(rolled_back("the response's body did not end")))?;
    let (ending, body) = recording.finish();
    Ok((ending, Response::from_parts(head, body.into())))
}

/// Ends the transaction of a request that has no key, if its handler took one.
async fn end_keyless<D: Database>(
    transaction: Option<D::Transaction>,
    ending: Ending,
) -> Result<(), Problem> {
    let Some(transaction) = transaction else { return Ok(()) };
    if !matches!(ending, Ending::Keep(_)) {
        raw::rollback(transaction).await;
        return Ok(());
    }
    raw::commit(transaction, None).await.map_err(|error| match error {
        Error::MayHaveRun(Doubt::CommitUnconfirmed(_)) => {
            let detail = "the commit was not confirmed, so the request may have had its effect";
            Problem::new(Code::OutcomeUnknown, detail).with_retryable(false)
        }
        other => other.into(),
    })
}

fn rolled_back(cause: &str) -> Problem {
    tracing::error!("{cause}, so its transaction was rolled back");
    let detail = format!("{cause}, so its transaction was rolled back; a retry runs it again");
    Problem::new(Code::RolledBack, detail).with_retryable(true)
}
