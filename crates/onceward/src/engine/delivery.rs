//! A holder's write, retried until the store has answered it.

use std::time::Duration;

use tokio::time::{Instant, sleep};

use super::{Busy, Engine, STORE_PATIENCE};
use crate::Signal;
use crate::raw::Detached;
use crate::store::{Action, Op, Reply, StoreError, Write};

const FIRST_PAUSE: Duration = Duration::from_millis(20);
const LONGEST_PAUSE: Duration = Duration::from_secs(1);

pub(crate) struct Delivery {
    busy: Busy,
    op: Op,
    if_late: Option<Box<(Instant, Op)>>,
}

impl Delivery {
    pub(crate) fn new(busy: Busy, op: Op) -> Self {
        Self { busy, op, if_late: None }
    }

    /// From the given time on, sends the given write in place of the first.
    pub(crate) fn if_late(self, if_late: Option<(Instant, Op)>) -> Self {
        Self { if_late: if_late.map(Box::new), ..self }
    }

    /// Waits for the reply as long as a caller can. The write goes on if that runs out, or if this is cancelled, and
    /// `then` is called with its reply in any case. A completion that is refused is answered with what the store holds.
    pub(crate) async fn attend(self, then: impl FnOnce(&Reply) + Send + 'static) -> Option<Reply> {
        if let Some(reply) =
            self.busy.engine().0.batcher.now(self.op()).filter(|reply| *reply == Reply::Applied)
        {
            then(&reply);
            return Some(reply);
        }
        let engine = self.busy.engine().clone();
        let delivery = Detached::new(async move {
            let reply = self.land().await;
            then(&reply);
            reply
        });
        let reply = tokio::time::timeout(STORE_PATIENCE, delivery).await.ok();
        if reply.is_none() {
            engine.0.listeners.signal(Signal::CompletionDelayed);
        }
        reply
    }

    /// For how long a claim that was not answered is expected to land. Its batch can be on its way for longer than a
    /// short lease.
    pub(crate) fn landing_time(lease: Duration) -> Duration {
        lease.max(STORE_PATIENCE)
    }

    /// Sends the write in the background, and again each second while a claim that it undoes may still land.
    pub(crate) fn repeat(engine: &Engine, op: Op, lease: Duration) {
        if engine.0.batcher.now(&op).is_some() {
            return;
        }
        let until = Instant::now() + Self::landing_time(lease);
        let delivery = Self::new(Busy::follow_up(engine), op);
        drop(Detached::new(async move {
            loop {
                // Judged before sending: a reply that comes late may be of a write that was applied early.
                let is_last = Instant::now() >= until;
                delivery.land().await;
                if is_last || delivery.busy.engine().0.work.is_closed() {
                    return;
                }
                sleep(LONGEST_PAUSE).await;
            }
        }));
    }

    fn op(&self) -> &Op {
        match self.if_late.as_deref() {
            Some((deadline, late)) if *deadline <= Instant::now() => late,
            _ => &self.op,
        }
    }

    async fn send(&self) -> Result<Reply, StoreError> {
        let (batcher, op) = (&self.busy.engine().0.batcher, self.op());
        match (batcher.send(op).await?, &op.action) {
            (Reply::Refused, Action::Update(Write { result: Some(_), .. })) => {
                batcher.send(&Op { id: op.id, action: Action::Read }).await
            }
            (reply, _) => Ok(reply),
        }
    }

    async fn land(&self) -> Reply {
        let mut pause = FIRST_PAUSE;
        loop {
            let sent = Instant::now();
            match self.send().await {
                Ok(Reply::Locked | Reply::Full) | Err(_) => tokio::time::sleep_until(sent + pause).await,
                Ok(reply) => return reply,
            }
            pause = (pause * 2).min(LONGEST_PAUSE);
        }
    }
}
