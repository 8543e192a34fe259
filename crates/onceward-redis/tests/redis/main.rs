//! The Redis store and cache, against real servers.

mod access;
mod cache;
mod cluster;
mod conformance;
mod hosted;
mod refusals;
mod replicas;
mod sentinel;
mod support;
mod survival;
mod urls;
mod values;
