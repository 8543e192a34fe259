//! Cuts off an HTTP/2 client that takes no data. Its socket never blocks, since it just opens no window.

use std::pin::{Pin, pin};
use std::task::{Context, Poll};

use bytes::Bytes;
use http_body::{Body, Frame};
use http_body_util::{BodyExt, Either};
use onceward::BoxError;
use tokio::sync::mpsc;
use tokio::time::timeout;

use super::client_io::WRITE_TIMEOUT;

/// The most that a stalled stream holds in each place.
const PIECE: usize = 16 << 10;

/// `None` is the body's end.
type Next = Option<Result<Frame<Bytes>, BoxError>>;

/// A body that another task reads, so that it can be freed while nobody polls this.
pub(super) struct Paced(mpsc::Receiver<Next>);

pub(super) fn pace<B>(body: B, is_http2: bool) -> Either<B, Paced>
where
    B: Body<Data = Bytes, Error = BoxError> + Send + 'static,
{
    if !is_http2 || body.is_end_stream() || body.size_hint().upper().is_some_and(|size| size <= PIECE as u64)
    {
        return Either::Left(body);
    }
    let (client, pieces) = mpsc::channel(2);
    tokio::spawn(async move {
        tokio::select! {
            biased;
            _ = hand_over(body, &client) => {}
            () = client.closed() => {}
        }
    });
    Either::Right(Paced(pieces))
}

async fn hand_over(
    body: impl Body<Data = Bytes, Error = BoxError>,
    client: &mpsc::Sender<Next>,
) -> Option<()> {
    let send = async |next| timeout(WRITE_TIMEOUT, client.send(next)).await.ok()?.ok();
    let mut body = pin!(body);
    while let Some(frame) = body.frame().await {
        match frame.map(Frame::into_data) {
            Ok(Ok(data)) => {
                // A slice would keep the whole body alive.
                for piece in data.chunks(PIECE) {
                    send(Some(Ok(Frame::data(Bytes::copy_from_slice(piece))))).await?;
                }
            }
            Ok(Err(trailers)) => send(Some(Ok(trailers))).await?,
            Err(error) => return send(Some(Err(error))).await,
        }
    }
    send(None).await
}

impl Body for Paced {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Next> {
        let cut_off = || Some(Err("the client took no data in time".into()));
        self.0.poll_recv(context).map(|next| next.unwrap_or_else(cut_off))
    }
}
