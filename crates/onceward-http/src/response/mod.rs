//! Turns a handler's response into a record, and a record into a replay.

mod body;
mod classify;
mod recorder;
mod recording;
mod stored;
mod stream;

pub use self::body::ResponseBody;
pub(crate) use self::body::passed_on;
pub(crate) use self::recorder::{Recorded, leased_mode, record};
pub(crate) use self::recording::{BodyEvent, Recording};
pub use self::stored::stored_response;
pub(crate) use self::stored::{replay, stored_within};
pub(crate) use self::stream::StreamEnd;
