//! The transactional mode through its public API: each rule on each database, at each isolation level.

/// Makes tests of functions that take a `Bench`. Rules after `on servers:` need more than one writer.
macro_rules! rules {
    ($($rule:ident),* $(,)? $(; on servers: $($server_rule:ident),* $(,)?)?) => {
        rules!(@module sqlite, cfg(test), SqliteStore, None, $($rule)*);
        rules!(@servers $($rule)* $($($server_rule)*)?);
    };
    (@servers $($rule:ident)*) => {
        rules!(@levels postgres, ignore = "needs PostgreSQL", PostgresStore, $($rule)*);
        rules!(@levels mysql, ignore = "needs MySQL or MariaDB", MysqlStore, $($rule)*);
    };
    (@levels $module:ident, $mark:meta, $store:ident, $($rule:ident)*) => {
        mod $module {
            use super::{$($rule),*};

            rules!(@module read_committed, $mark, $store, Some(onceward_sql::Isolation::ReadCommitted), $($rule)*);
            rules!(@module repeatable_read, $mark, $store, Some(onceward_sql::Isolation::RepeatableRead), $($rule)*);
            rules!(@module serializable, $mark, $store, Some(onceward_sql::Isolation::Serializable), $($rule)*);
        }
    };
    (@module $module:ident, $mark:meta, $store:ident, $level:expr, $($rule:ident)*) => {
        mod $module {
            $(
                #[test]
                #[$mark]
                fn $rule() {
                    crate::bench::check::<onceward_sql::$store>($level, |bench| Box::pin(super::$rule(bench)));
                }
            )*
        }
    };
}

mod bench;
mod http;
mod inbox;
mod joined;
mod ledger;
mod ordinary;
mod owned;
mod steps;
