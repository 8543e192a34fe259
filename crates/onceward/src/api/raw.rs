//! The engine without types, for building entry points such as the HTTP layer.
//!
//! [`Operation::run`](crate::Operation::run) claims a key in a [`Mode`] or finds its answer, does the work, and
//! records its [`Ending`].

pub use crate::base::Detached;
pub use crate::format::Stored;
pub use crate::run::{
    Claim, Compare, Ended, Ending, First, InTransaction, KeySpace, Lease, Leased, LeasedWith, Mode,
    OnDatabase, Performed, Recover, Request, Run, Start, Subject, TransactionClaim, UnitOf, begin_plain,
    commit, rollback,
};
pub use crate::runtime::ResultBudget;
