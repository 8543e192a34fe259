//! What the proxy asks of the operating system.

/// Listens from now on, so that no signal falls between the first request and the handler.
#[cfg(unix)]
pub(super) fn stop_signal() -> std::io::Result<impl Future<Output = ()>> {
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
pub(super) fn stop_signal() -> std::io::Result<impl Future<Output = ()>> {
    Ok(futures_util::FutureExt::map(tokio::signal::ctrl_c(), drop))
}

/// The allocator keeps freed memory for some seconds, which in a flood of uploads is twice `max_buffered`. Blocks
/// that ordinary requests use are smaller than this, and are still kept.
pub(super) fn return_memory_promptly() {
    const KIBIBYTES: std::ffi::c_long = 1024;
    mimalloc::option_set(mimalloc::sys::mi_option_arena_purge_immediate_size, KIBIBYTES);
}

#[cfg(unix)]
pub(super) fn adjust_limits() -> std::io::Result<()> {
    use rustix::process::{Resource, Rlimit, Signal, getrlimit, setrlimit};
    use tokio::signal::unix::{SignalKind, signal};
    // The usual soft limit of 1,024 files is reached with 500 requests. Where it can't be raised, it stays.
    let maximum = getrlimit(Resource::Nofile).maximum;
    let _ = setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum });
    // With a handler, which outlives its listener, a write past the limit on file size fails and does not kill.
    signal(SignalKind::from_raw(Signal::XFSZ.as_raw())).map(drop)
}

#[cfg(not(unix))]
pub(super) fn adjust_limits() -> std::io::Result<()> {
    Ok(())
}
