//! Log lines on standard error.

use tracing::Level;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::layer::SubscriberExt;
use tracing_subscriber::util::SubscriberInitExt;

use onceward_proxy::config::{Config, LogFormat, LogLevel};

pub(crate) fn start(config: &Config) {
    let level = match config.log_level.unwrap_or_default() {
        LogLevel::Error => Level::ERROR,
        LogLevel::Warn => Level::WARN,
        LogLevel::Info => Level::INFO,
        LogLevel::Debug => Level::DEBUG,
    };
    // Only our own lines: those of drivers can hold headers and statements with their values.
    let registry = tracing_subscriber::registry().with(Targets::new().with_target("onceward", level));
    // A closed or full log must not stop requests.
    let lines = tracing_subscriber::fmt::layer()
        .with_writer(std::io::stderr)
        .with_target(false)
        .log_internal_errors(false);
    match config.log_format.unwrap_or_default() {
        LogFormat::Text => registry.with(lines).init(),
        LogFormat::Json => registry.with(lines.json().flatten_event(true)).init(),
    }
}
