//! Why a request got no response, which decides whether its key is freed.

use std::fmt;
use std::time::Duration;

pub(crate) enum Failure {
    /// The server can't have acted on the request.
    NotSent(anyhow::Error),
    /// The connection failed after some of the request may have been written.
    Lost(anyhow::Error),
    /// Nothing was sent or received for this long. The server may have acted on the request.
    TimedOut(Duration),
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::NotSent(cause) => write!(f, "it could not be reached: {cause:#}"),
            Self::Lost(cause) => write!(f, "the connection broke: {cause:#}"),
            Self::TimedOut(timeout) => write!(f, "it was silent for {timeout:?}"),
        }
    }
}
