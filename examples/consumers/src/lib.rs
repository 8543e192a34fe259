//! What both consumers share: the event, and the tables that they write.

mod books;
mod deposit;

pub use self::books::Books;
pub use self::deposit::Deposit;
