//! Work on a body, such as parsing or hashing. Cheap work is done at once, and the rest on a blocking thread.

use std::sync::LazyLock;

use tokio::sync::Semaphore;
use tokio::task::{JoinError, spawn_blocking};

/// Few jobs run at once, since each takes memory beside its body.
static PERMITS: LazyLock<Semaphore> = LazyLock::new(|| {
    Semaphore::new(std::thread::available_parallelism().map_or(1, |cores| cores.get().div_ceil(2)))
});

/// Unlike a boxed future, it lets a trait object return cheap work with no allocation.
pub(crate) enum Job<T> {
    Done(T),
    Blocking(Box<dyn FnOnce() -> T + Send>),
}

impl<T: Send + 'static> Job<T> {
    pub(crate) fn new(is_cheap: bool, work: impl FnOnce() -> T + Send + 'static) -> Self {
        if is_cheap { Self::Done(work()) } else { Self::Blocking(Box::new(work)) }
    }

    pub(crate) async fn run(self) -> T {
        let work = match self {
            Self::Done(value) => return value,
            Self::Blocking(work) => work,
        };
        let _permit = PERMITS.acquire().await;
        match spawn_blocking(work).await.map_err(JoinError::try_into_panic) {
            Ok(value) => value,
            Err(Ok(panic)) => std::panic::resume_unwind(panic),
            // The runtime is shutting down, and drops this task next.
            Err(Err(_)) => std::future::pending().await,
        }
    }
}
