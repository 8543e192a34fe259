//! Without the feature `grpc` no method has a schema.

use std::collections::HashMap;

use bytes::Bytes;

use super::Method;
use super::message::Reading;

#[derive(Clone)]
pub(super) enum Schema {}

pub(super) fn methods(_: &[Vec<u8>]) -> Result<HashMap<String, Method>, String> {
    Ok(HashMap::new())
}

impl Schema {
    pub(super) fn has_field(&self, _: &[String]) -> bool {
        match *self {}
    }

    pub(super) fn read(&self, _: Bytes, _: &[String]) -> Result<Reading, String> {
        match *self {}
    }
}
