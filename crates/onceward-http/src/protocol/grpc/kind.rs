//! The kinds of gRPC method.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(not(feature = "grpc"), expect(dead_code, reason = "only descriptors tell most kinds"))]
pub(super) enum MethodKind {
    /// It is not in the descriptors, so it may be any of the others.
    Undescribed,
    Unary,
    /// Unary, with `idempotency_level = IDEMPOTENT`.
    Repeatable,
    /// It has no side effects, and passes through as a GET does.
    Read,
    StreamsReplies,
    StreamsRequests,
}
