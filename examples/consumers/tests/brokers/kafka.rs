use std::process::Command;
use std::time::Duration;

use rdkafka::consumer::{BaseConsumer, Consumer};
use rdkafka::mocking::MockCluster;
use rdkafka::producer::{DefaultProducerContext, FutureProducer, FutureRecord};
use rdkafka::{ClientConfig, Offset, TopicPartitionList};

use crate::rules::{Broker, rules};

const TIMEOUT: Duration = Duration::from_secs(60);

struct Kafka {
    producer: FutureProducer,
    cluster: MockCluster<'static, DefaultProducerContext>,
}

fn client(servers: String) -> ClientConfig {
    ClientConfig::new().set("bootstrap.servers", servers).clone()
}

impl Broker for Kafka {
    async fn start() -> Self {
        let cluster = MockCluster::new(1).unwrap();
        cluster.create_topic("deposits", 1, 1).unwrap();
        let producer = client(cluster.bootstrap_servers()).set("compression.type", "gzip").create().unwrap();
        Self { producer, cluster }
    }

    async fn publish(&self, payload: &[u8]) {
        self.producer.send(FutureRecord::<(), _>::to("deposits").payload(payload), TIMEOUT).await.unwrap();
    }

    fn command(&self) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_kafka"));
        command.args(["--brokers", &self.cluster.bootstrap_servers(), "--topic", "deposits"]);
        command
    }

    async fn acknowledged(&self, group: &str) -> u64 {
        let observer: BaseConsumer =
            client(self.cluster.bootstrap_servers()).set("group.id", group).create().unwrap();
        let mut partitions = TopicPartitionList::new();
        partitions.add_partition("deposits", 0);
        match observer.committed_offsets(partitions, TIMEOUT).unwrap().elements()[0].offset() {
            Offset::Offset(next) => next.try_into().unwrap(),
            _ => 0,
        }
    }
}

rules!(Kafka);
