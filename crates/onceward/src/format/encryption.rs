//! Encryption of results with XChaCha20-Poly1305.

use std::fmt;
use std::path::Path;
use std::str::FromStr;

use chacha20poly1305::aead::{Aead, KeyInit, Payload};
use chacha20poly1305::{XChaCha20Poly1305, XNonce};

use super::head;
use crate::base::Unreadable;

const NONCE_BYTES: usize = 24;
const MAX_ID_LENGTH: usize = 32;

/// The keys that results are encrypted with. The first encrypts; all decrypt, each found by its id.
///
/// It is parsed from entries of the form `id:key`, parted by commas or white space, where `key` is 64 hex digits
/// (`openssl rand -hex 32`). A `#` starts a comment that runs to the end of its line.
#[derive(Clone)]
pub struct Keyring(Vec<(String, XChaCha20Poly1305)>);

/// Keys that can't be read. The message never shows them.
#[derive(Clone, Debug, thiserror::Error)]
#[error("encryption keys: {0}")]
pub struct KeyringError(String);

impl Keyring {
    /// Reads the keys from an environment variable.
    pub fn from_env(name: &str) -> Result<Self, KeyringError> {
        std::env::var(name)
            .map_err(|_| KeyringError(format!("the variable {name} is not set to text")))?
            .parse()
    }

    /// Reads the keys from a file.
    pub fn from_file(path: impl AsRef<Path>) -> Result<Self, KeyringError> {
        let path = path.as_ref();
        std::fs::read_to_string(path)
            .map_err(|error| KeyringError(format!("{}: {error}", path.display())))?
            .parse()
    }

    /// Appends the key's id, a nonce and the ciphertext to `out`.
    pub(super) fn encrypt(&self, mut out: Vec<u8>, msg: &[u8], aad: &[u8]) -> Vec<u8> {
        let (id, cipher) = &self.0[0];
        let nonce: [u8; NONCE_BYTES] = rand::random();
        let sealed =
            cipher.encrypt(&XNonce::from(nonce), Payload { msg, aad }).expect("a result is under 256 GiB");
        out.reserve_exact(1 + id.len() + NONCE_BYTES + sealed.len());
        head::append(&(id, nonce), &mut out);
        out.extend_from_slice(&sealed);
        out
    }

    pub(super) fn decrypt(&self, stored: &[u8], aad: &[u8]) -> Result<Vec<u8>, Unreadable> {
        let ((id, nonce), msg) = postcard::take_from_bytes::<(&str, [u8; NONCE_BYTES])>(stored)?;
        let id_shown = id.get(..MAX_ID_LENGTH).unwrap_or(id);
        let (_, cipher) = self.0.iter().find(|(known, _)| known == id).ok_or_else(|| {
            Unreadable(format!("its result is encrypted with the key {id_shown:?}, which is not set"))
        })?;
        cipher.decrypt(&XNonce::from(nonce), Payload { msg, aad }).map_err(|_| {
            Unreadable(format!(
                "the key {id_shown:?} does not open its result: the key is wrong, or it is damaged"
            ))
        })
    }
}

impl FromStr for Keyring {
    type Err = KeyringError;

    fn from_str(text: &str) -> Result<Self, KeyringError> {
        let uncommented = text.lines().filter_map(|line| line.split('#').next());
        let entries = uncommented.flat_map(|line| line.split([',', ' ', '\t', '\u{feff}']));
        let mut keys: Vec<(String, XChaCha20Poly1305)> = Vec::new();
        for entry in entries.filter(|entry| !entry.is_empty()) {
            let fail = |problem| KeyringError(format!("entry {} {problem}", keys.len() + 1));
            let (id, digits) = entry.split_once(':').ok_or_else(|| fail("has no id; write it as id:key"))?;
            let mut key = [0; 32];
            hex::decode_to_slice(digits, &mut key).map_err(|_| {
                fail("needs 64 hex digits after the colon; make them with `openssl rand -hex 32`")
            })?;
            if id.is_empty() || id.len() > MAX_ID_LENGTH || keys.iter().any(|(known, _)| known == id) {
                return Err(fail("needs an id of its own, of 1 to 32 bytes"));
            }
            keys.push((id.into(), XChaCha20Poly1305::new(&key.into())));
        }
        if keys.is_empty() {
            Err(KeyringError("there are none; write one as id:key".into()))
        } else {
            Ok(Self(keys))
        }
    }
}

impl fmt::Debug for Keyring {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self.0.iter().map(|(id, _)| id)).finish()
    }
}
