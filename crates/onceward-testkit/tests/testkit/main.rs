//! The suite passes sound stores and catches broken ones, and the faults and clocks do what they say.

mod broken;
mod caught;
mod clocks;
mod faulty;

mod memory_store {
    onceward_testkit::conformance!(onceward::store::MemoryStore::new());
}

/// Shows that each broken store fails through its bug alone, and that tests can share a store.
mod shared_store_with_no_bug {
    use std::sync::Arc;

    use tokio::sync::OnceCell;

    use crate::broken::{BrokenStore, Bug};

    static STORE: OnceCell<Arc<BrokenStore>> = OnceCell::const_new();

    onceward_testkit::conformance!(
        #[cfg(test)]
        STORE.get_or_init(async || Arc::new(BrokenStore::new(Bug::None))).await.clone()
    );
}
