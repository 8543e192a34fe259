//! What an operator does and sees, through the real binary.

/// Runs each `fn(Site)` on SQLite, and as ignored tests on each server.
macro_rules! on_every_store {
    ($($test:ident),* $(,)?) => {$(
        mod $test {
            use crate::site::Site;

            #[test]
            fn sqlite() {
                super::$test(Site::sqlite());
            }

            #[test]
            #[ignore = "needs PostgreSQL"]
            fn postgres() {
                super::$test(Site::on(&onceward_servers::Postgres::shared().new_database()));
            }

            #[test]
            #[ignore = "needs MySQL or MariaDB"]
            fn mysql() {
                super::$test(Site::on(&onceward_servers::Mysql::shared().new_database()));
            }

            #[test]
            #[ignore = "needs Redis"]
            fn redis() {
                super::$test(Site::on(&onceward_servers::Redis::shared().url()));
            }
        }
    )*};
}

mod bulk;
mod check;
mod config_files;
mod encryption;
mod listing;
mod logs;
mod maintenance;
mod resolving;
mod settling;
mod signals;
mod site;
#[path = "../support/mod.rs"]
mod support;
mod trust;
