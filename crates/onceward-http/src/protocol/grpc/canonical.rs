//! The canonical form of a message. It is JSON, so that `include` and `exclude` work on it. It is a storage format.
//!
//! Fields that are set go by their names, extensions by `[full.name]` and unknown fields by `#number`. Floats go by
//! their bits and bytes by hex digits. Protobuf's own JSON mapping would drop the unknown fields.

use std::collections::BTreeMap;

use prost_reflect::{DynamicMessage, MapKey, ReflectMessage, Value};
use serde::{Serialize, Serializer};

/// Each `Any` gives the decoder a new allowance for nesting, so only this many inside each other are opened.
const MAX_ANY_DEPTH: u8 = 2;

pub(super) fn json(message: &DynamicMessage) -> Vec<u8> {
    serde_json::to_vec(&Canonical::Message(message, MAX_ANY_DEPTH)).expect("every name is a string")
}

/// The number is how many more `Any` may be opened.
enum Canonical<'a> {
    Message(&'a DynamicMessage, u8),
    Value(&'a Value, u8),
    Unknown(Vec<u8>),
}

impl Serialize for Canonical<'_> {
    fn serialize<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        match *self {
            Self::Message(message, opens) => serialize_message(message, opens, out),
            Self::Value(value, opens) => serialize_value(value, opens, out),
            Self::Unknown(ref encoded) => out.serialize_str(&hex::encode(encoded)),
        }
    }
}

fn serialize_message<S: Serializer>(message: &DynamicMessage, opens: u8, out: S) -> Result<S::Ok, S::Error> {
    let packed = if opens > 0 { unpack_any(message) } else { None };
    let mut members = BTreeMap::new();
    for (field, value) in message.fields() {
        members.insert(field.name().to_owned(), Canonical::Value(value, opens));
    }
    for (extension, value) in message.extensions() {
        members.insert(format!("[{}]", extension.full_name()), Canonical::Value(value, opens));
    }
    for field in message.unknown_fields() {
        let member = members.entry(format!("#{}", field.number()));
        if let Canonical::Unknown(encoded) = member.or_insert(Canonical::Unknown(Vec::new())) {
            field.encode(encoded);
        }
    }
    if let Some(packed) = &packed {
        members.insert("value".into(), Canonical::Message(packed, opens - 1));
    }
    members.serialize(out)
}

fn serialize_value<S: Serializer>(value: &Value, opens: u8, out: S) -> Result<S::Ok, S::Error> {
    match value {
        Value::Bool(value) => value.serialize(out),
        Value::I32(value) | Value::EnumNumber(value) => value.serialize(out),
        Value::I64(value) => value.serialize(out),
        Value::U32(value) => value.serialize(out),
        Value::U64(value) => value.serialize(out),
        Value::F32(value) => value.to_bits().serialize(out),
        Value::F64(value) => value.to_bits().serialize(out),
        Value::String(value) => value.serialize(out),
        Value::Bytes(value) => hex::encode(value).serialize(out),
        Value::Message(message) => serialize_message(message, opens, out),
        Value::List(items) => out.collect_seq(items.iter().map(|item| Canonical::Value(item, opens))),
        Value::Map(entries) => {
            let entries = entries.iter().map(|(key, value)| (key_text(key), Canonical::Value(value, opens)));
            BTreeMap::from_iter(entries).serialize(out)
        }
    }
}

fn key_text(key: &MapKey) -> String {
    match key {
        MapKey::Bool(key) => key.to_string(),
        MapKey::I32(key) => key.to_string(),
        MapKey::I64(key) => key.to_string(),
        MapKey::U32(key) => key.to_string(),
        MapKey::U64(key) => key.to_string(),
        MapKey::String(key) => key.clone(),
    }
}

/// The message inside an `Any`, if the descriptors have its type.
fn unpack_any(message: &DynamicMessage) -> Option<DynamicMessage> {
    let any = Some(message.descriptor()).filter(|any| any.full_name() == "google.protobuf.Any")?;
    let (url, value) = (message.get_field_by_name("type_url")?, message.get_field_by_name("value")?);
    let packed = any.parent_pool().get_message_by_name(url.as_str()?.rsplit('/').next()?)?;
    DynamicMessage::decode(packed, value.as_bytes()?.clone()).ok()
}
