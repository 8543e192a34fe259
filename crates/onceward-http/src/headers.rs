//! The headers that the layer reads and writes, and helpers for a service that forwards requests.

pub use crate::protocol::is_grpc;
pub use crate::wire::headers::{
    IDEMPOTENCY_OUTCOME, IDEMPOTENT_REPLAYED, check_host, is_hop_by_hop, is_upgrade, list,
};
