//! The run loop behind every entry point: claim a key or find its answer, do the work, and record its ending.

mod admission;
mod attempt;
mod batched_claim;
mod compare;
mod decision;
mod ending;
mod key_space;
mod lease;
mod marker;
mod note;
mod recovery;
mod request;
mod run_loop;
mod transactional;

pub(crate) use self::admission::{Admission, NextAction, outcome_of, unexpected_reply};
pub use self::attempt::Attempt;
pub use self::compare::{Compare, First};
pub(crate) use self::ending::Resolved;
pub use self::ending::{Ended, Ending};
pub use self::key_space::KeySpace;
pub use self::lease::{Lease, Leased, LeasedWith};
pub(crate) use self::marker::is_marker;
pub(crate) use self::recovery::{Findings, ask};
pub use self::recovery::{Recover, Recovery, Unsettled};
pub use self::request::{Request, Start};
pub use self::run_loop::{Claim, Mode, Performed, Run, Subject, UnitOf};
pub(crate) use self::transactional::apply_in;
pub use self::transactional::{InTransaction, OnDatabase, TransactionClaim, begin_plain, commit, rollback};
