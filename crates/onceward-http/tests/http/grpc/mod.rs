//! gRPC through tonic.

mod messages;
mod outcomes;
pub(crate) mod server;
mod streams;

const KEY: (&str, &str) = ("idempotency-key", "k");

fn refused(status: tonic::Code, code: &str, retryable: bool) -> (tonic::Code, String, bool) {
    (status, code.into(), retryable)
}

pub(crate) fn framed(message: &[u8]) -> Vec<u8> {
    [&[0][..], &(message.len() as u32).to_be_bytes(), message].concat()
}
