//! The connections to one server. Each is opened on first use, and replaced after any failure.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::Duration;

use onceward::store::StoreError;
use redis::aio::MultiplexedConnection;
use redis::{
    AsyncConnectionConfig, Client, ConnectionAddr, ConnectionInfo, ErrorKind, Pipeline, ProtocolVersion,
    PushInfo, PushKind, RedisError, Value,
};
use rustls::crypto::{CryptoProvider, ring};
use tokio::sync::RwLock;

use super::refresh::{Refreshable, StaleFlag};
use crate::error::{unexpected, without_arguments};
use crate::options::Purpose;
use crate::report::Report;

/// Shorter than the engine's timeout, so that it learns that nothing was sent.
pub(super) const CONNECT_TIMEOUT: Duration = Duration::from_secs(2);
/// A bound for callers that set none.
const RESPONSE_TIMEOUT: Duration = Duration::from_secs(30);

/// Which of a server's connections a call takes. Each is opened on first use.
#[derive(Clone, Copy)]
pub(crate) enum Channel {
    /// Ordinary batches.
    Normal,
    /// Large writes and scans, which would hold up the others.
    Bulk,
    /// Questions about the layout, which a replica or a sentinel may answer too.
    Discovery,
}

impl Channel {
    pub(crate) fn for_bytes(bytes: usize) -> Self {
        if bytes > 256 << 10 { Self::Bulk } else { Self::Normal }
    }
}

/// Keeps other pipelines off a connection while one may block. Valkey 9.1 leaves commands that are queued behind a
/// `WAIT` unread until more arrive.
type BlockingLock = Arc<RwLock<()>>;

pub(crate) struct Node {
    info: ConnectionInfo,
    name: String,
    purpose: Purpose,
    connections: [Refreshable<(MultiplexedConnection, BlockingLock)>; 3],
    disconnected: Arc<AtomicBool>,
    generation: Arc<AtomicU64>,
}

impl Node {
    /// `generation` counts the connections that a store opens for its records.
    pub(super) fn new(info: ConnectionInfo, purpose: Purpose, generation: &Arc<AtomicU64>) -> Self {
        // The driver reports that an idle connection was closed only under RESP3.
        let login = info.redis_settings().clone().set_protocol(ProtocolVersion::RESP3);
        let tcp = info.tcp_settings().clone().set_nodelay(true);
        Self {
            name: info.addr().to_string(),
            info: info.set_redis_settings(login).set_tcp_settings(tcp),
            purpose,
            connections: std::array::from_fn(|_| Refreshable::new(purpose)),
            disconnected: Arc::default(),
            generation: Arc::clone(generation),
        }
    }

    /// Its host and port.
    pub(crate) fn name(&self) -> &str {
        &self.name
    }

    pub(super) fn host(&self) -> &str {
        self.name.rsplit_once(':').map_or(&self.name, |(host, _)| host)
    }

    /// A connection that is not known to be broken. After an error nothing was sent.
    pub(super) async fn connect(&self, channel: Channel) -> Result<Connection<'_>, StoreError> {
        let dial = |stale| {
            let purpose = Some(self.purpose).filter(|_| !matches!(channel, Channel::Discovery));
            let dialing = dial(self.info.clone(), purpose, stale, Arc::clone(&self.disconnected));
            let generation = Arc::clone(&self.generation);
            async move {
                let driver = dialing.await?;
                generation.fetch_add(purpose.is_some().into(), Ordering::SeqCst);
                Ok((driver, BlockingLock::default()))
            }
        };
        let ((driver, blocking), stale) = self.connections[channel as usize].get(dial).await?;
        Ok(Connection { node: self, driver, blocking, stale })
    }

    /// Sends commands that name no key, and gives a reply for each. A reply may be an error.
    pub(crate) async fn ask<const N: usize>(
        &self,
        channel: Channel,
        commands: [redis::Cmd; N],
    ) -> Result<[Value; N], StoreError> {
        self.connect(channel).await?.ask(commands).await
    }

    /// Whether the server has closed a connection since this was last asked.
    pub(super) fn was_disconnected(&self) -> bool {
        self.disconnected.swap(false, Ordering::Relaxed)
    }

    /// Makes the next call on each channel connect anew. Calls in flight keep their connection.
    pub(super) fn discard(&self) {
        self.connections.iter().for_each(|channel| channel.discard_if(|_| true));
    }
}

pub(super) struct Connection<'a> {
    node: &'a Node,
    driver: MultiplexedConnection,
    blocking: BlockingLock,
    stale: StaleFlag,
}

impl Connection<'_> {
    /// As [`Node::ask`].
    pub(super) async fn ask<const N: usize>(
        &mut self,
        commands: [redis::Cmd; N],
    ) -> Result<[Value; N], StoreError> {
        let mut pipeline = Pipeline::with_capacity(N);
        for command in commands {
            pipeline.add_command(command);
        }
        self.send(&pipeline, false).await?.try_into().map_err(|_| unexpected(&Value::Nil))
    }

    /// Gives one reply for each command. If it fails or is dropped, the connection is not used again.
    pub(super) async fn send(
        &mut self,
        pipeline: &Pipeline,
        may_block: bool,
    ) -> Result<Vec<Value>, StoreError> {
        let _lock = match may_block {
            true => (Some(self.blocking.write().await), None),
            false => (None, Some(self.blocking.read().await)),
        };
        let on_failure = scopeguard::guard((), |()| {
            // What silenced one connection has probably silenced the idle ones too.
            if self.stale.mark() {
                self.node.discard();
            }
        });
        let replies =
            self.driver.send_packed_commands(pipeline, 0, pipeline.len()).await.map_err(|error| {
                StoreError::uncertain(format!("lost the connection to Redis at {}: {error}", self.node.name))
                    .with_source(error)
            })?;
        if replies.len() != pipeline.len() {
            return Err(StoreError::uncertain(format!("Redis at {} miscounted its replies", self.node.name)));
        }
        scopeguard::ScopeGuard::into_inner(on_failure);
        Ok(replies)
    }
}

async fn dial(
    info: ConnectionInfo,
    purpose: Option<Purpose>,
    stale: StaleFlag,
    disconnected: Arc<AtomicBool>,
) -> Result<MultiplexedConnection, StoreError> {
    let server = info.addr().to_string();
    if matches!(info.addr(), ConnectionAddr::TcpTls { .. }) && CryptoProvider::get_default().is_none() {
        // The driver takes the process's provider, and panics if two are linked and none is chosen. An error
        // here means that another thread has just chosen one.
        #[allow(deprecated, reason = "ring is deprecated only for its lack of post-quantum key exchange")]
        let _ = ring::default_provider().install_default();
    }
    let config = AsyncConnectionConfig::new()
        .set_connection_timeout(None)
        .set_response_timeout(Some(RESPONSE_TIMEOUT))
        .set_push_sender(move |push: PushInfo| {
            if push.kind == PushKind::Disconnection {
                disconnected.store(true, Ordering::Relaxed);
                stale.mark();
            }
            Ok::<(), ()>(())
        });
    let failed = |error| connect_error(&server, &error);
    let handshake = async {
        let client = Client::open(info).map_err(failed)?;
        let mut driver =
            client.get_multiplexed_async_connection_with_config(&config).await.map_err(failed)?;
        if let Some(Purpose::Store { volatile }) = purpose {
            let info = driver.send_packed_command(&redis::cmd("INFO")).await.map_err(failed)?;
            Report::new(&server, info)?.check_as_store(volatile)?;
        }
        Ok(driver)
    };
    tokio::time::timeout(CONNECT_TIMEOUT, handshake).await.map_err(|_| {
        StoreError::not_applied(format!(
            "can't connect to Redis at {server}: no answer in {CONNECT_TIMEOUT:?}"
        ))
    })?
}

/// The driver's error is not kept as the source, since a server may quote the password in its reply to `HELLO`.
fn connect_error(server: &str, error: &RedisError) -> StoreError {
    let text = error.to_string();
    let cause = without_arguments(&text);
    let refusal = |cause: &str| StoreError::setup(format!("Redis at {server} {cause}"));
    match (error.kind(), error.code()) {
        (ErrorKind::RESP3NotSupported, _) => refusal("does not know HELLO; 7.0 or later is needed"),
        (_, Some("NOAUTH")) => refusal("needs a password, and none was given"),
        (ErrorKind::AuthenticationFailed, _) | (_, Some("WRONGPASS")) => {
            refusal(&format!("refused the user or the password ({cause})"))
        }
        _ => StoreError::not_applied(format!("can't connect to Redis at {server}: {cause}")),
    }
}
