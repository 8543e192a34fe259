//! What stands in place of a key's record when that is in a later key space.

use std::time::Duration;

use crate::format::Head;
use crate::store::{Bytes, Record, Write};

const MOVED: &[u8] = &[5];

/// A done record of no attempt. The route is that of the request that moved.
pub(crate) fn marker(key: &str, route: &str, keep: Duration) -> Write {
    Write::done(Head { key, route, ..Head::default() }.encode(), Bytes::from_static(MOVED), keep)
}

pub(crate) fn is_marker(record: &Record) -> bool {
    record.result.as_deref() == Some(MOVED) && Head::decode(&record.head).is_ok_and(|head| head.attempt == 0)
}
