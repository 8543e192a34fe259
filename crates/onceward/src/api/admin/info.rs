//! A record as an operator sees it.

use serde::{Serialize, Serializer};

use crate::base::{Timestamp, Unreadable};
use crate::format::{Head, Journal, REOPENED, Sealer, StepState};
use crate::policy::INBOX_OPERATION;
use crate::store::{Bytes, Record, RecordId, Version};

/// The state of a key.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum KeyState {
    /// Its holder is at work.
    Running,
    /// Its effect may have happened.
    Unknown,
    /// It has its answer.
    Done,
    /// It failed after some of its steps. A retry of the same request goes on from there.
    Failed,
    /// It is free, as if it had no record. Only its count of attempts is kept, since one of them was in doubt.
    Released,
}

impl KeyState {
    /// Its name in listings.
    pub fn name(self) -> &'static str {
        match self {
            Self::Running => "running",
            Self::Unknown => "unknown",
            Self::Done => "done",
            Self::Failed => "failed",
            Self::Released => "released",
        }
    }
}

/// The entry point that made a record.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum KeyKind {
    /// A function, or a transactional step of one.
    Call,
    /// An HTTP request or a gRPC call.
    Request,
    /// An event in an inbox.
    Event,
}

/// A key's record when it was read. The texts are its caller's, so escape them. They are empty if the record is
/// [unreadable](Self::unreadable).
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct KeyInfo {
    /// Tells apart the records of one key in several operations or scopes.
    #[serde(serialize_with = "as_text")]
    pub id: RecordId,
    /// The key.
    pub key: String,
    /// The operation's name: a route's `operation` or else `http`, and `inbox` for all consumer groups.
    pub operation: String,
    /// The method and path of a request, or the consumer group of an event.
    pub route: String,
    /// Its state.
    pub state: KeyState,
    /// The last attempt's number.
    pub attempt: u32,
    /// When the last attempt was claimed.
    #[serde(serialize_with = "as_text")]
    pub claimed_at: Timestamp,
    /// When the lease ends or ended. For a done key that is when it was completed.
    #[serde(serialize_with = "as_text")]
    pub lease_until: Timestamp,
    /// When the key is forgotten.
    #[serde(serialize_with = "as_text")]
    pub expires_at: Timestamp,
    /// The steps that have finished.
    pub finished_steps: Vec<String>,
    /// The steps that started and have no outcome.
    pub open_steps: Vec<String>,
    /// Whether it has a result that can't be read without an encryption key.
    pub encrypted: bool,
    /// Why the record can't be decoded, if so.
    pub unreadable: Option<String>,
    #[serde(skip)]
    pub(super) version: Version,
    #[serde(skip)]
    pub(super) head: Bytes,
    #[serde(skip)]
    pub(super) read_at: Timestamp,
}

impl KeyInfo {
    /// The entry point that made it.
    pub fn kind(&self) -> KeyKind {
        match (self.operation == INBOX_OPERATION, self.route.is_empty()) {
            (true, _) => KeyKind::Event,
            (false, false) => KeyKind::Request,
            (false, true) => KeyKind::Call,
        }
    }

    pub(super) fn new(id: RecordId, record: Record) -> Self {
        let state = match &record.result {
            Some(result) if result == REOPENED => KeyState::Failed,
            Some(_) => KeyState::Done,
            None if record.lapsed() => KeyState::Unknown,
            None => KeyState::Running,
        };
        let needs_key = |result| Sealer::default().open(&id, "", result).is_err();
        let mut info = Self {
            id,
            key: String::new(),
            operation: String::new(),
            route: String::new(),
            state,
            attempt: 0,
            claimed_at: Timestamp(0),
            lease_until: record.lease_until,
            expires_at: record.expires_at,
            finished_steps: Vec::new(),
            open_steps: Vec::new(),
            encrypted: state == KeyState::Done && record.result.as_ref().is_some_and(needs_key),
            unreadable: None,
            version: record.version(),
            head: record.head.clone(),
            read_at: record.read_at,
        };
        info.unreadable = info.describe(&record.head).err().map(|Unreadable(cause)| cause);
        info
    }

    fn describe(&mut self, head: &[u8]) -> Result<(), Unreadable> {
        let head = Head::decode(head)?;
        (self.key, self.operation, self.route) = (head.key.into(), head.operation.into(), head.route.into());
        (self.attempt, self.claimed_at) = (head.attempt, head.claimed_at());
        for (name, state) in Journal::of(&head)?.steps() {
            match state {
                StepState::Open(_) => self.open_steps.push(name.into()),
                StepState::Finished(_) => self.finished_steps.push(name.into()),
            }
        }
        if self.state == KeyState::Failed && self.open_steps.is_empty() && self.finished_steps.is_empty() {
            self.state = KeyState::Released;
        }
        Ok(())
    }
}

fn as_text<S: Serializer>(value: &impl std::fmt::Display, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_str(value)
}
