//! The layer over real loopback sockets: in axum, actix-web, hyper and tonic.

mod formats;
mod frameworks;
mod grpc;
mod pacing;
mod properties;
mod rules;
mod support;
