//! From a handler's response to a record, and back.

mod body;
mod negotiation;
mod recorder;
mod recording;
mod stored;
mod stream;
mod verdict;

use http::Response;

pub use self::body::ResponseBody;
pub(crate) use self::body::Whole;
pub(crate) use self::negotiation::make_acceptable;
pub(crate) use self::recorder::{Recorded, leased, record};
pub(crate) use self::recording::{Piece, Recording};
pub use self::stored::stored_response;
pub(crate) use self::stored::{replay, stored_within};
pub(crate) use self::stream::{Stream, Tail};
use crate::headers::{IDEMPOTENCY_OUTCOME, remove_in_order};

/// The response to a request that is not guarded.
pub(crate) fn passed_on<B>(mut response: Response<B>) -> Response<ResponseBody<B>> {
    remove_in_order(response.headers_mut(), &IDEMPOTENCY_OUTCOME);
    response.map(ResponseBody::passed_on)
}
