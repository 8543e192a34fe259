//! Why a request got no response, which decides whether its key is freed.

use std::time::Duration;

#[derive(derive_more::Display)]
pub(crate) enum Failure {
    /// The server can't have acted on the request.
    #[display("it could not be reached: {_0:#}")]
    NotSent(anyhow::Error),
    /// The connection failed after some of the request may have been written.
    #[display("the connection broke: {_0:#}")]
    Lost(anyhow::Error),
    /// Nothing was sent or received for this long. The server may have acted on the request.
    #[display("it was silent for {_0:?}")]
    TimedOut(Duration),
}
