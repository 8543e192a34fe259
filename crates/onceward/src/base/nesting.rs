//! What an operation or a step knows of the calls that it makes.
//!
//! A nested call's error says nothing about what its caller did before, so the caller's verdict depends on where the
//! error came from. Each operation and step therefore runs in a frame, which notes how its nested calls ended.

use std::cell::Cell;

use futures_util::FutureExt;

tokio::task_local! {
    static FRAME: Frame;
}

#[derive(Default)]
struct Frame {
    /// Chosen when it is first needed.
    id: Cell<Option<FrameId>>,
    nested: Cell<Nested>,
}

/// Tells one frame from another.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct FrameId(u64);

/// The worst ending of a nested call.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Nested {
    #[default]
    Succeeded,
    Failed,
    Unknown,
}

/// Runs `work` in a frame of its own.
pub(crate) fn in_frame<F: Future>(work: F) -> impl Future<Output = (F::Output, Nested)> {
    FRAME.scope(Frame::default(), work.map(|output| (output, FRAME.with(|frame| frame.nested.get()))))
}

/// Tells the frame around a call, if there is one, how the call ended.
pub(crate) fn report(ending: Nested) {
    let _ = FRAME.try_with(|frame| frame.nested.set(frame.nested.get().max(ending)));
}

/// Whether this task is inside an operation.
pub(crate) fn is_nested() -> bool {
    FRAME.try_with(|_| ()).is_ok()
}

/// The innermost frame of this task.
pub(crate) fn current() -> Option<FrameId> {
    let id = |frame: &Frame| {
        let id = frame.id.get().unwrap_or_else(|| FrameId(rand::random()));
        frame.id.set(Some(id));
        id
    };
    FRAME.try_with(id).ok()
}
