//! Sets up the process for the proxy: logging, signals, resource limits and the allocator.

use onceward_proxy::{Config, LogFormat, LogLevel};
use tracing::Level;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::layer::SubscriberExt;
use tracing_subscriber::util::SubscriberInitExt;

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

pub(crate) fn start_logging(config: &Config) {
    let level = match config.log_level.unwrap_or_default() {
        LogLevel::Error => Level::ERROR,
        LogLevel::Warn => Level::WARN,
        LogLevel::Info => Level::INFO,
        LogLevel::Debug => Level::DEBUG,
    };
    // Only Onceward's lines are logged, because a driver's can contain headers and query parameters.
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

/// Completes at SIGTERM or SIGINT. The handlers are installed at once, and not when the future is first polled.
#[cfg(unix)]
pub(crate) fn stop_signal() -> std::io::Result<impl Future<Output = ()>> {
    use tokio::signal::unix::{SignalKind, signal};
    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    Ok(async move {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
    })
}

#[cfg(not(unix))]
pub(crate) fn stop_signal() -> std::io::Result<impl Future<Output = ()>> {
    Ok(futures_util::FutureExt::map(tokio::signal::ctrl_c(), drop))
}

/// The allocator keeps freed memory for some seconds, which can reach twice `max_buffered` in a flood of uploads.
/// This returns large blocks at once. The smaller ones that ordinary requests use are still kept.
pub(crate) fn return_memory_promptly() {
    const KIBIBYTES: std::ffi::c_long = 1024;
    mimalloc::option_set(mimalloc::sys::mi_option_arena_purge_immediate_size, KIBIBYTES);
}

#[cfg(unix)]
pub(crate) fn adjust_limits() -> std::io::Result<()> {
    use rustix::process::{Resource, Rlimit, Signal, getrlimit, setrlimit};
    use tokio::signal::unix::{SignalKind, signal};
    // The usual soft limit of 1,024 files is reached with 500 requests. Where it can't be raised, it stays.
    let maximum = getrlimit(Resource::Nofile).maximum;
    let _ = setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum });
    // With a handler, a write past the file size limit fails instead of killing the process. Tokio never removes it.
    signal(SignalKind::from_raw(Signal::XFSZ.as_raw())).map(drop)
}
