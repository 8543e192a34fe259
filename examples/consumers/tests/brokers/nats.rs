use std::process::Command;

use async_nats::jetstream::{self, stream};
use onceward_servers::Nats;

use crate::rules::{Broker, rules};

pub struct JetStream {
    server: Nats,
    context: jetstream::Context,
    pub stream: stream::Stream,
}

impl Broker for JetStream {
    async fn start() -> Self {
        let server = Nats::start();
        let context = jetstream::new(async_nats::connect(server.url()).await.unwrap());
        let stream = context.create_stream("deposits").await.unwrap();
        Self { server, context, stream }
    }

    async fn publish(&self, payload: &[u8]) {
        self.context.publish("deposits", payload.to_vec().into()).await.unwrap().await.unwrap();
    }

    fn command(&self) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_nats"));
        command.args(["--server", &self.server.url(), "--stream", "deposits"]);
        command
    }

    async fn acknowledged(&self, group: &str) -> u64 {
        self.stream.consumer_info(group).await.unwrap().ack_floor.stream_sequence
    }
}

rules!(JetStream);
