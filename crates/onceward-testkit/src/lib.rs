//! Tools for testing Onceward stores, and code that runs on them.
//!
//! - [`conformance!`] gives a store one test for each rule of the store contract.
//! - [`FaultyStore`] loses, delays and refuses another store's calls.
//! - [`ManualClock`] and [`TokioClock`] let a test move an embedded store's time.
//! - `simulation`, with the feature of that name, checks the engine's promise under seeded faults.

mod clock;
mod faulty;
pub mod rules;
#[cfg(feature = "simulation")]
pub mod simulation;

pub use clock::{ManualClock, TokioClock};
pub use faulty::{Batch, Fault, Faults, FaultyStore};

/// Expands to one test for each of the [`rules`] of the store contract. Use it inside a module of its own.
///
/// The expression gives the store. It is evaluated once for each test, on a multi-threaded tokio runtime, and may
/// use `.await`. The tests may share one database: each uses random ids. The store must follow real time.
///
/// ```no_run
/// mod memory {
///     onceward_testkit::conformance!(onceward::store::MemoryStore::new());
/// }
///
/// mod on_a_server {
///     # async fn connect() -> onceward::store::MemoryStore { onceward::store::MemoryStore::new() }
///     onceward_testkit::conformance!(#[ignore = "needs a server"] connect().await);
/// }
/// ```
#[macro_export]
macro_rules! conformance {
    (#[$attribute:meta] $store:expr $(,)?) => {
        $crate::__with_rules!([$crate::__tests] (#[$attribute]) $store;);
    };
    ($store:expr $(,)?) => {
        $crate::__with_rules!([$crate::__tests] () $store;);
    };
}

#[doc(hidden)]
#[macro_export]
macro_rules! __tests {
    (@one ($(#[$attribute:meta])?) $rule:ident $store:expr) => {
        #[test]
        $(#[$attribute])?
        fn $rule() {
            $crate::__block_on(async { $crate::rules::$rule(::std::sync::Arc::new($store)).await });
        }
    };
    ($attributes:tt $store:expr; $($module:ident: [$($rule:ident,)*])*) => {
        $($($crate::__tests!(@one $attributes $rule $store);)*)*
    };
}

#[doc(hidden)]
pub fn __block_on(test: impl Future<Output = ()>) {
    let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(4).enable_all().build();
    runtime.expect("a tokio runtime does not start").block_on(test);
}
