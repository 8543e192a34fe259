//! The proxy's top-level settings. A flag overrides its environment variable, which overrides the config file.

use std::collections::BTreeMap;

use onceward::policy::{Route, Size, Span, filled};
use onceward::{Policies, Policy};
use serde::Deserialize;

/// Declares each setting once. It becomes a field of [`Config`], and a flag with its environment variable.
macro_rules! settings {
    ($(#[$about:meta] $flags:ident on $base:ident { $(#[doc = $doc:tt] $(#[arg $arg:tt])* $name:ident: $kind:ty,)* })*) => {
        $(
            #[$about]
            #[cfg(feature = "clap")]
            #[derive(clap::Args)]
            pub struct $flags {
                $(#[doc = $doc] $(#[arg $arg])* $name: Option<$kind>,)*
                #[command(flatten)]
                base: $base,
            }

            #[cfg(feature = "clap")]
            impl $flags {
                /// Reads the config file, if one is named, and applies the flags to it.
                pub fn load(self) -> anyhow::Result<Config> {
                    let mut config = self.base.load()?;
                    $(config.$name = self.$name.or(config.$name);)*
                    Ok(config)
                }
            }
        )*

        /// The settings of a config file. The two log settings are left to the program that runs the proxy.
        #[derive(Clone, Default, Deserialize)]
        #[serde(default, deny_unknown_fields)]
        #[non_exhaustive]
        #[allow(rustdoc::bare_urls, reason = "the fields' comments are also the flags' help")]
        pub struct Config {
            $($(#[doc = $doc] #[serde(deserialize_with = "filled")] pub $name: Option<$kind>,)*)*
            /// The policy of every route, unless the route or its profile overrides it
            pub defaults: Policy,
            /// Named policies that routes can select
            pub profiles: BTreeMap<String, Policy>,
            /// The paths that have a policy of their own
            pub routes: Vec<Route>,
        }
    };
}

settings! {
    /// The flags of every command that opens the store.
    StoreFlags on FileFlag {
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
    /// The flags for all top-level settings.
    ProxyFlags on StoreFlags {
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
        /// The browser origins that may read the proxy's own answers, separated by commas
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

#[cfg(feature = "clap")]
#[derive(clap::Args)]
struct FileFlag {
    /// A .toml or .yaml file of settings
    #[arg(long, short, env = unless_empty("ONCEWARD_CONFIG"), value_name = "FILE")]
    config: Option<std::path::PathBuf>,
}

#[cfg(feature = "clap")]
impl FileFlag {
    /// An empty file is valid: launchers pass one, and give all settings as flags.
    fn load(self) -> anyhow::Result<Config> {
        Ok(self.config.map(|path| onceward::policy::read_file(&path)).transpose()?.unwrap_or_default())
    }
}

impl Config {
    /// The store's URL, or the default.
    pub fn store_url(&self) -> &str {
        self.store.as_deref().unwrap_or("sqlite://onceward.db")
    }

    /// The namespace, or the default.
    pub fn namespace(&self) -> &str {
        self.namespace.as_deref().unwrap_or("default")
    }

    /// The defaults and the profiles.
    pub fn policies(&self) -> Policies {
        let policies = Policies::new().defaults(self.defaults.clone());
        self.profiles.iter().fold(policies, |policies, (name, policy)| policies.profile(name, policy.clone()))
    }
}

/// Browser origins: a list in the file, or comma-separated text in a flag or variable.
#[derive(Clone, Deserialize)]
pub struct Origins(pub Vec<String>);

impl From<String> for Origins {
    fn from(text: String) -> Self {
        Self(text.split(',').map(str::trim).filter(|origin| !origin.is_empty()).map(String::from).collect())
    }
}

/// The form of log lines.
#[derive(Clone, Copy, Default, Deserialize)]
#[cfg_attr(feature = "clap", derive(clap::ValueEnum))]
#[serde(rename_all = "lowercase")]
#[allow(missing_docs, reason = "comments on the variants would show in --help")]
pub enum LogFormat {
    #[default]
    Text,
    Json,
}

/// The least severe level that is logged.
#[derive(Clone, Copy, Default, Deserialize)]
#[cfg_attr(feature = "clap", derive(clap::ValueEnum))]
#[serde(rename_all = "lowercase")]
#[allow(missing_docs, reason = "comments on the variants would show in --help")]
pub enum LogLevel {
    Error,
    Warn,
    #[default]
    Info,
    Debug,
}

/// Compose files and manifests often leave a variable empty to mean that it is unset.
#[cfg(feature = "clap")]
fn unless_empty(variable: &'static str) -> Option<&'static str> {
    std::env::var_os(variable).is_none_or(|value| !value.is_empty()).then_some(variable)
}
