//! The event.

use anyhow::{bail, ensure};
use serde::Deserialize;
use serde_json::Value;

/// An event such as `{"id": "evt_1", "cents": 250}`.
#[derive(Debug)]
pub struct Deposit {
    /// Chosen by the producer, so it is the same when the producer sends the event again.
    pub id: String,
    /// The amount.
    pub cents: i64,
}

impl Deposit {
    /// Reads a message. Another delivery would not cure an error here.
    pub fn parse(payload: &[u8]) -> anyhow::Result<Self> {
        #[derive(Deserialize)]
        struct Fields {
            #[serde(default)]
            id: Value,
            cents: i64,
        }
        let Fields { id, cents } = serde_json::from_slice(payload)?;
        let id = match id {
            Value::String(id) => id,
            // A float has lost digits, and could be mistaken for another event's id.
            Value::Number(id) if !id.is_f64() => id.to_string(),
            _ => bail!("the event needs an id that is a string or a 64-bit integer"),
        };
        ensure!(!id.trim().is_empty(), "the event's id is blank");
        ensure!(id.len() <= 255, "the event's id is longer than 255 bytes");
        ensure!(!id.contains(char::is_control), "the event's id has a control character");
        Ok(Self { id, cents })
    }
}
