//! What a holder knows of its own lease.

use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::{Instant, timeout_at};

/// A lease as its holder sees it. It never lasts longer here than in the store.
#[derive(Default)]
pub(crate) struct LeaseStatus {
    state: Mutex<State>,
    lost: Notify,
}

#[derive(Clone, Copy, Default, PartialEq)]
enum State {
    /// The attempt is in a transaction or unguarded, so there is no lease to lose.
    #[default]
    None,
    Until(Instant),
    /// The same, after it had run out once. Others may have taken the attempt to be in doubt meanwhile.
    Revived(Instant),
    /// Its holder has ended it, or the record has another owner. It is not renewed again.
    Over,
}

impl LeaseStatus {
    /// Notes that the store has confirmed a lease of this length, which was asked for at `asked`.
    pub(crate) fn confirm(&self, asked: Instant, lease: Duration) {
        let mut state = self.state.lock();
        *state = match *state {
            State::None => State::Until(asked + lease),
            State::Until(until) if until > Instant::now() => State::Until(asked + lease),
            State::Until(_) | State::Revived(_) => State::Revived(asked + lease),
            State::Over => State::Over,
        };
    }

    /// Ends it for good, and says whether this call did.
    pub(crate) fn end(&self) -> bool {
        let before = std::mem::replace(&mut *self.state.lock(), State::Over);
        self.lost.notify_waiters();
        before != State::Over
    }

    pub(crate) fn is_over(&self) -> bool {
        *self.state.lock() == State::Over
    }

    /// When it runs out unless it is renewed, if it has had no gap.
    pub(crate) fn unbroken_until(&self) -> Option<Instant> {
        if let State::Until(until) = *self.state.lock() { Some(until) } else { None }
    }

    pub(crate) fn is_lost(&self) -> bool {
        match *self.state.lock() {
            State::None => false,
            State::Until(until) | State::Revived(until) => until <= Instant::now(),
            State::Over => true,
        }
    }

    pub(crate) async fn lost(&self) {
        loop {
            let ended = self.lost.notified();
            let state = *self.state.lock();
            match state {
                _ if self.is_lost() => return,
                State::Until(until) | State::Revived(until) => drop(timeout_at(until, ended).await),
                State::None | State::Over => ended.await,
            }
        }
    }
}
