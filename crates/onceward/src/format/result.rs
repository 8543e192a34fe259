//! The envelope around a result: one byte for its kind, then the bytes, encrypted if there are keys.

use bytes::Bytes;

#[cfg(feature = "encryption")]
use super::encryption::Keyring;
use super::identity::RecordId;
use crate::base::Unreadable;

const VALUE: u8 = 1;
const FAILURE: u8 = 2;
const OMITTED: u8 = 3;
const ENCRYPTED: u8 = 0x80;

/// In place of a result: the operation failed, and its record stays for its finished steps or its count of attempts.
/// A retry takes the record over.
pub(crate) const REOPENED: &[u8] = &[4];

/// What a done record holds.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Stored {
    /// The operation's result.
    Value(Bytes),
    /// An error that asked to be kept.
    Failure(Bytes),
    /// It ran, but its result was not stored. The bytes are a short note, such as an HTTP status.
    Omitted(Bytes),
}

impl Stored {
    /// The bytes, whatever their kind.
    pub fn bytes(&self) -> &Bytes {
        let (Self::Value(bytes) | Self::Failure(bytes) | Self::Omitted(bytes)) = self;
        bytes
    }
}

/// Seals and opens results. Each belongs to a record and to a step of it, which is `""` for the operation itself.
#[derive(Default)]
pub(crate) struct Sealer {
    #[cfg(feature = "encryption")]
    pub(crate) keyring: Option<Keyring>,
}

#[cfg_attr(not(feature = "encryption"), expect(unused_variables))]
impl Sealer {
    pub(crate) fn seal(&self, id: &RecordId, step: &str, stored: &Stored) -> Bytes {
        let kind = match stored {
            Stored::Value(_) => VALUE,
            Stored::Failure(_) => FAILURE,
            Stored::Omitted(_) => OMITTED,
        };
        #[cfg(feature = "encryption")]
        if let Some(keyring) = &self.keyring {
            let kind = kind | ENCRYPTED;
            return keyring.encrypt(vec![kind], stored.bytes(), &binding(kind, id, step)).into();
        }
        [&[kind], &stored.bytes()[..]].concat().into()
    }

    pub(crate) fn open(&self, id: &RecordId, step: &str, sealed: &Bytes) -> Result<Stored, Unreadable> {
        let kind = sealed.first().copied().unwrap_or_default();
        let wrap = match kind & !ENCRYPTED {
            VALUE => Stored::Value,
            FAILURE => Stored::Failure,
            OMITTED => Stored::Omitted,
            _ => return Err(Unreadable("its result is damaged or from a later version".into())),
        };
        if kind & ENCRYPTED == 0 {
            return Ok(wrap(sealed.slice(1..)));
        }
        #[cfg(feature = "encryption")]
        if let Some(keyring) = &self.keyring {
            return keyring.decrypt(&sealed[1..], &binding(kind, id, step)).map(|plain| wrap(plain.into()));
        }
        Err(Unreadable("its result is encrypted, and no encryption key is set".into()))
    }
}

/// The associated data, so that a ciphertext moved to another record does not open.
#[cfg(feature = "encryption")]
fn binding(kind: u8, id: &RecordId, step: &str) -> Vec<u8> {
    [&[kind], &id.0[..], step.as_bytes()].concat()
}
