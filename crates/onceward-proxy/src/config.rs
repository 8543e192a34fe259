//! The top-level settings: a flag beats a variable, which beats the file.

use std::collections::BTreeMap;
use std::path::PathBuf;

use clap::{Args, ValueEnum};
use onceward::policy::{Route, Size, Span, filled, read_file};
use onceward::{Policies, Policy};
use serde::Deserialize;

/// Declares each setting once, as a flag with its variable and as a field of the file.
macro_rules! settings {
    ($($(#[$group_meta:meta])* $group:ident { $($(#[$meta:meta])* $name:ident: $kind:ty,)* })*) => {
        $(
            $(#[$group_meta])*
            #[derive(Args)]
            pub struct $group { $($(#[$meta])* $name: Option<$kind>,)* }

            impl $group {
                fn override_in(self, config: &mut Config) {
                    $(config.$name = self.$name.or(config.$name.take());)*
                }
            }
        )*

        /// The config file, with flags and variables laid over it.
        #[derive(Default, Deserialize)]
        #[serde(default, deny_unknown_fields)]
        pub struct Config {
            $($(#[serde(deserialize_with = "filled")] pub $name: Option<$kind>,)*)*
            defaults: Policy,
            profiles: BTreeMap<String, Policy>,
            pub routes: Vec<Route>,
        }
    };
}

settings! {
    StoreSettings {
        /// The store's URL: sqlite://FILE, postgres://, mysql://, redis:// or memory:// [default: sqlite://onceward.db]
        #[arg(long, env = unless_empty("ONCEWARD_STORE"), value_name = "URL", hide_env_values = true)]
        store: String,
        /// Keeps applications apart in a shared store or cache [default: default]
        #[arg(long, env = unless_empty("ONCEWARD_NAMESPACE"), value_name = "NAME")]
        namespace: String,
        /// A response cache in front of the store: memory:// or redis://
        #[arg(long, env = unless_empty("ONCEWARD_CACHE"), value_name = "URL", hide_env_values = true)]
        cache: String,
        /// A file of id:key entries to encrypt results with; ONCEWARD_ENCRYPTION_KEYS can hold them instead
        // Empty is an error here: a secret that failed to load must not turn encryption off.
        #[arg(long, env = "ONCEWARD_ENCRYPTION_KEY_FILE", value_name = "FILE")]
        encryption_key_file: String,
    }
    ProxySettings {
        /// The API to front, such as http://127.0.0.1:3000
        #[arg(long, env = unless_empty("ONCEWARD_UPSTREAM"), value_name = "URL", hide_env_values = true)]
        upstream: String,
        /// Speak HTTP/2 to the upstream for all requests, not only for gRPC
        #[arg(long, env = unless_empty("ONCEWARD_UPSTREAM_HTTP2"), value_name = "BOOL")]
        #[arg(num_args = 0..=1, default_missing_value = "true")]
        upstream_http2: bool,
        /// Where to listen [default: 127.0.0.1:8080]
        #[arg(long, env = unless_empty("ONCEWARD_LISTEN"), value_name = "HOST:PORT")]
        listen: String,
        /// Where to serve /live, /health, /info and /metrics
        #[arg(long, env = unless_empty("ONCEWARD_ADMIN"), value_name = "HOST:PORT")]
        admin: String,
        /// How long to finish work after SIGTERM [default: 25s]
        #[arg(long, env = unless_empty("ONCEWARD_DRAIN"), value_name = "TIME")]
        drain: Span,
        /// The bound on all buffered bodies together [default: 256MiB]
        #[arg(long, env = unless_empty("ONCEWARD_MAX_BUFFERED"), value_name = "SIZE")]
        max_buffered: Size,
        /// The bound on guarded requests that run or wait [default: 50000]
        #[arg(long, env = unless_empty("ONCEWARD_MAX_IN_FLIGHT"), value_name = "COUNT")]
        max_in_flight: usize,
        /// The bound on client connections [default: 10000]
        #[arg(long, env = unless_empty("ONCEWARD_MAX_CONNECTIONS"), value_name = "COUNT")]
        max_connections: usize,
        /// The browser origins that may read the proxy's own answers, parted by commas
        #[arg(long, env = unless_empty("ONCEWARD_CORS_ORIGINS"), value_name = "ORIGINS")]
        cors_origins: Origins,
        /// A protobuf FileDescriptorSet of the upstream's gRPC services
        #[arg(long, env = unless_empty("ONCEWARD_DESCRIPTORS"), value_name = "FILE")]
        descriptors: String,
        /// The form of log lines [default: text]
        #[arg(long, env = unless_empty("ONCEWARD_LOG_FORMAT"), value_name = "FORMAT")]
        log_format: LogFormat,
        /// How much to log; debug has a line for each guarded request [default: info]
        #[arg(long, env = unless_empty("ONCEWARD_LOG_LEVEL"), value_name = "LEVEL")]
        log_level: LogLevel,
    }
}

/// The flags of every command that opens the store.
#[derive(Args)]
pub struct StoreFlags {
    /// A .toml or .yaml file of settings
    #[arg(long, short, env = unless_empty("ONCEWARD_CONFIG"), value_name = "FILE")]
    config: Option<PathBuf>,
    #[command(flatten)]
    settings: StoreSettings,
}

impl StoreFlags {
    pub fn load(self) -> anyhow::Result<Config> {
        // An empty file is valid: launchers pass one, and give all settings as flags.
        let mut config = self.config.map(|path| read_file(&path)).transpose()?.unwrap_or_default();
        self.settings.override_in(&mut config);
        Ok(config)
    }
}

#[derive(Args)]
pub struct ProxyFlags {
    #[command(flatten)]
    settings: ProxySettings,
    #[command(flatten)]
    store: StoreFlags,
}

impl ProxyFlags {
    pub fn load(self) -> anyhow::Result<Config> {
        let mut config = self.store.load()?;
        self.settings.override_in(&mut config);
        Ok(config)
    }
}

impl Config {
    pub fn store_url(&self) -> &str {
        self.store.as_deref().unwrap_or("sqlite://onceward.db")
    }

    pub fn namespace(&self) -> &str {
        self.namespace.as_deref().unwrap_or("default")
    }

    pub fn policies(&self) -> Policies {
        let policies = Policies::new().defaults(self.defaults.clone());
        self.profiles.iter().fold(policies, |policies, (name, policy)| policies.profile(name, policy.clone()))
    }
}

/// A list in the file, and text parted by commas in a flag or variable.
#[derive(Clone, Deserialize)]
pub struct Origins(pub Vec<String>);

impl From<String> for Origins {
    fn from(text: String) -> Self {
        Self(text.split(',').map(str::trim).filter(|origin| !origin.is_empty()).map(String::from).collect())
    }
}

#[derive(Clone, Copy, Default, Deserialize, ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum LogFormat {
    #[default]
    Text,
    Json,
}

#[derive(Clone, Copy, Default, Deserialize, ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum LogLevel {
    Error,
    Warn,
    #[default]
    Info,
    Debug,
}

/// Compose files and manifests often leave a variable empty to mean that it is unset.
fn unless_empty(variable: &'static str) -> Option<&'static str> {
    std::env::var_os(variable).is_none_or(|value| !value.is_empty()).then_some(variable)
}
