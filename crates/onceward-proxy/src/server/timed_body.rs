//! A write timeout for HTTP/2 responses.
//!
//! An HTTP/2 client can stall a response by opening no window. The socket then never blocks and hyper stops polling
//! the body, so a separate task reads the body into a small channel, and drops it if the channel stays full.

use std::pin::{Pin, pin};
use std::task::{Context, Poll};

use bytes::Bytes;
use http_body::{Body, Frame};
use http_body_util::{BodyExt, Either};
use onceward::BoxError;
use tokio::sync::mpsc;
use tokio::time::timeout;

use super::client_io::WRITE_TIMEOUT;

/// Bounds the memory that a stalled stream occupies in each queue.
const CHUNK_SIZE: usize = 16 << 10;

/// `None` is the body's end.
type Next = Option<Result<Frame<Bytes>, BoxError>>;

pub(crate) struct TimedBody(mpsc::Receiver<Next>);

pub(crate) fn wrap<B>(body: B, is_http2: bool) -> Either<B, TimedBody>
where
    B: Body<Data = Bytes, Error = BoxError> + Send + 'static,
{
    if !is_http2
        || body.is_end_stream()
        || body.size_hint().upper().is_some_and(|size| size <= CHUNK_SIZE as u64)
    {
        return Either::Left(body);
    }
    let (client, chunks) = mpsc::channel(2);
    tokio::spawn(async move {
        tokio::select! {
            biased;
            _ = pump(body, &client) => {}
            () = client.closed() => {}
        }
    });
    Either::Right(TimedBody(chunks))
}

async fn pump(body: impl Body<Data = Bytes, Error = BoxError>, client: &mpsc::Sender<Next>) -> Option<()> {
    let send = async |next| timeout(WRITE_TIMEOUT, client.send(next)).await.ok()?.ok();
    let mut body = pin!(body);
    while let Some(frame) = body.frame().await {
        match frame.map(Frame::into_data) {
            Ok(Ok(data)) => {
                // A slice would keep the whole body alive.
                for chunk in data.chunks(CHUNK_SIZE) {
                    send(Some(Ok(Frame::data(Bytes::copy_from_slice(chunk))))).await?;
                }
            }
            Ok(Err(trailers)) => send(Some(Ok(trailers))).await?,
            Err(error) => return send(Some(Err(error))).await,
        }
    }
    send(None).await
}

impl Body for TimedBody {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Next> {
        let timed_out = || Some(Err("the client took no data in time".into()));
        self.0.poll_recv(context).map(|next| next.unwrap_or_else(timed_out))
    }
}
