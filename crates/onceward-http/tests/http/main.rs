//! The layer over real loopback sockets: in axum, actix-web, hyper and tonic.

mod grpc;
mod support;
