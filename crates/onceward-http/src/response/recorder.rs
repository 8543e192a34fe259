//! Records a response under a lease, on its way to the first caller.

use bytes::Bytes;
use futures_util::FutureExt;
use http::Response;
use http_body::Body;
use onceward::BoxError;
use onceward::raw::Lease;

use super::{Piece, Recording, ResponseBody, Stream};
use crate::budget::SMALL_BODY;
use crate::guard::{Guard, Route};

/// A body that is ready at once is recorded before the response leaves. Any other is left to a [`Stream`].
pub(crate) async fn record<B>(
    guard: &Guard,
    route: &Route,
    lease: Lease,
    response: Response<B>,
) -> (Response<ResponseBody<B>>, Option<Box<Stream<B>>>)
where
    B: Body<Data = Bytes, Error: Into<BoxError>> + Unpin,
{
    let (mut head, mut body) = response.into_parts();
    let mut recording = Recording::start(guard, route, &mut head, &body);
    // With no body to hold back, the head itself is the end of the response.
    let head_is_all = recording.looks_complete();
    let unfinished = loop {
        let piece = if head_is_all {
            let late = |_| Piece::Broken("the body did not end".into());
            Some(
                tokio::time::timeout(route.settings().timeout, recording.next(&mut body))
                    .await
                    .unwrap_or_else(late),
            )
        } else {
            recording.next(&mut body).now_or_never()
        };
        match piece {
            Some(Piece::Data(data)) if recording.received <= SMALL_BODY as u64 => drop(recording.push(data)),
            Some(Piece::End) => {
                let (ending, whole, charge) = recording.finish(&route.operation);
                lease.end(ending).await;
                return (Response::from_parts(head, whole.charged(charge).into()), None);
            }
            Some(Piece::Broken(_)) if head_is_all => {
                lease.end(recording.broken()).await;
                return (Response::from_parts(head, ResponseBody::default()), None);
            }
            unfinished => break unfinished,
        }
    };
    let (stream, outlet) =
        Stream::new(route.operation.clone(), guard.budget.clone(), lease, recording, body, unfinished);
    (Response::from_parts(head, ResponseBody::streamed(outlet)), Some(Box::new(stream)))
}
