//! Reading messages by their descriptors.

use bytes::Bytes;
use prost_reflect::prost_types::method_options::IdempotencyLevel;
use prost_reflect::{
    DescriptorPool, DynamicMessage, FieldDescriptor, Kind, MessageDescriptor, MethodDescriptor, Value,
};

use super::canonical;
use super::kind::MethodKind;
use crate::wire::FoundKey;

/// The type of a method's request.
#[derive(Clone)]
pub(super) struct Schema(MessageDescriptor);

pub(super) fn methods(sets: &[Vec<u8>]) -> Result<Vec<(String, MethodKind, Option<Schema>)>, String> {
    let remedy = "make the set with `protoc --include_imports --descriptor_set_out`";
    let mut methods = Vec::new();
    for set in sets {
        let pool = DescriptorPool::decode(&set[..]).map_err(|error| format!("{error}; {remedy}"))?;
        if pool.services().len() == 0 {
            return Err(format!("the set has no service; {remedy}"));
        }
        for service in pool.services() {
            methods.extend(service.methods().map(|method| {
                let name = format!("{}/{}", service.full_name(), method.name());
                (name, kind_of(&method), Some(Schema(method.input())))
            }));
        }
    }
    Ok(methods)
}

fn kind_of(method: &MethodDescriptor) -> MethodKind {
    match method.method_descriptor_proto().options.as_ref().map(|options| options.idempotency_level()) {
        Some(IdempotencyLevel::NoSideEffects) => MethodKind::Read,
        _ if method.is_client_streaming() => MethodKind::StreamsRequests,
        _ if method.is_server_streaming() => MethodKind::StreamsReplies,
        Some(IdempotencyLevel::Idempotent) => MethodKind::Repeatable,
        _ => MethodKind::Unary,
    }
}

impl Schema {
    pub(super) fn has_field(&self, paths: &[String]) -> bool {
        paths.iter().any(|path| self.fields_along(path).is_some())
    }

    /// The message in its canonical form, and its key.
    pub(super) fn read(&self, message: Bytes, key_paths: &[String]) -> Result<(Vec<u8>, FoundKey), String> {
        // prost bounds the nesting.
        let message = DynamicMessage::decode(self.0.clone(), message).map_err(|error| error.to_string())?;
        let part_at =
            |path: &String| match self.fields_along(path).and_then(|fields| key_in(&message, &fields)) {
                Some(Err(problem)) => FoundKey(Err(problem)),
                part => FoundKey::of(part.iter().flatten().map(Vec::as_slice)),
            };
        Ok((canonical::json(&message), FoundKey::joined(key_paths.iter().map(part_at))))
    }

    fn fields_along(&self, path: &str) -> Option<Vec<FieldDescriptor>> {
        let mut kind = Kind::Message(self.0.clone());
        let descend = |name| {
            let message = kind.as_message()?;
            let field = message.get_field_by_name(name).or_else(|| message.get_field_by_json_name(name))?;
            kind = field.kind();
            Some(field)
        };
        path.split('.').map(descend).collect()
    }
}

/// A field that is not set has no key. In proto3 that is also an empty string or a zero.
fn key_in(message: &DynamicMessage, path: &[FieldDescriptor]) -> Option<Result<Vec<u8>, &'static str>> {
    let (field, rest) = path.split_first().filter(|(field, _)| message.has_field(field))?;
    Some(match &*message.get_field(field) {
        Value::Message(inner) if !rest.is_empty() => return key_in(inner, rest),
        Value::List(items) if !rest.is_empty() => match &items[..] {
            [Value::Message(only)] => return key_in(only, rest),
            _ => Err("is in a repeated field that has several elements"),
        },
        Value::String(text) => Ok(text.clone().into()),
        Value::Bytes(bytes) => Ok(hex::encode(bytes).into()),
        Value::I32(number) => Ok(number.to_string().into()),
        Value::I64(number) => Ok(number.to_string().into()),
        Value::U32(number) => Ok(number.to_string().into()),
        Value::U64(number) => Ok(number.to_string().into()),
        _ => Err("is not a string, bytes or an integer"),
    })
}
