//! Without the feature `grpc` no method has a schema.

use bytes::Bytes;

use super::kind::MethodKind;
use crate::wire::FoundKey;

#[derive(Clone)]
pub(super) enum Schema {}

pub(super) fn methods(_: &[Vec<u8>]) -> Result<Vec<(String, MethodKind, Option<Schema>)>, String> {
    Ok(Vec::new())
}

impl Schema {
    pub(super) fn has_field(&self, _: &[String]) -> bool {
        match *self {}
    }

    pub(super) fn read(&self, _: Bytes, _: &[String]) -> Result<(Vec<u8>, FoundKey), String> {
        match *self {}
    }
}
