//! The consumers as real processes, on a NATS server and on librdkafka's mock cluster.

mod database;
mod kafka;
mod kills;
mod nats;
mod rules;
