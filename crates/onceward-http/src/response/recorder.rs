//! Records a response under a lease, on its way to the first caller.

use bytes::Bytes;
use futures_util::FutureExt;
use http::Response;
use http_body::Body;
use onceward::BoxError;
use onceward::raw::{Custody, Ending, LeasedWith, Stored};

use super::stored::{note, status_of};
use super::{Piece, Recording, ResponseBody, Stream};
use crate::budget::{Account, Charge, SMALL_BODY};
use crate::guard::Route;

pub(crate) enum Recorded<B> {
    /// The body was ready at once, so the response leaves only after its ending is written.
    Whole(Ending, Response<ResponseBody<B>>),
    /// The response leaves now, and its body follows as the stream runs.
    Streaming(Response<ResponseBody<B>>, Box<Stream<B>>),
}

/// The leased mode, with the record counted against the budget until the store has it.
pub(crate) fn leased(account: &Account) -> LeasedWith {
    LeasedWith(Box::new(Unwritten { has_room: account.has_room(), charge: account.charge(), status: None }))
}

struct Unwritten {
    has_room: bool,
    charge: Charge,
    status: Option<u16>,
}

impl Custody for Unwritten {
    fn has_room(&self) -> bool {
        self.has_room
    }

    fn hold(&mut self, result: &Stored) {
        self.charge.raise_to(result.bytes().len());
        self.status = status_of(result);
    }

    fn note(&self) -> Bytes {
        self.status.map(note).unwrap_or_default()
    }
}

pub(crate) async fn record<B>(account: &Account, route: &Route, response: Response<B>) -> Recorded<B>
where
    B: Body<Data = Bytes, Error: Into<BoxError>> + Unpin,
{
    let (mut head, mut body) = response.into_parts();
    let mut recording = Recording::start(account.charge(), route, &mut head, &body);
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
                return Recorded::Whole(ending, Response::from_parts(head, whole.charged(charge).into()));
            }
            Some(Piece::Broken(_)) if head_is_all => {
                return Recorded::Whole(
                    recording.broken(),
                    Response::from_parts(head, ResponseBody::default()),
                );
            }
            unfinished => break unfinished,
        }
    };
    let (stream, outlet) = Stream::new(route, account.clone(), recording, body, unfinished);
    Recorded::Streaming(Response::from_parts(head, ResponseBody::streamed(outlet)), Box::new(stream))
}
