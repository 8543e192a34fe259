//! Collects and validates a key, which a request may give several times or in several parts.

/// The key if there is one, or what is wrong with it.
#[derive(Clone)]
pub(crate) struct FoundKey(pub(crate) Result<Option<String>, &'static str>);

impl Default for FoundKey {
    fn default() -> Self {
        Self(Ok(None))
    }
}

impl FoundKey {
    pub(crate) const MAX_LEN: usize = 255;

    pub(crate) fn of<'a>(values: impl IntoIterator<Item = &'a [u8]>) -> Self {
        let mut found = Self::default();
        values.into_iter().for_each(|key| found.add(key));
        found
    }

    /// Several parts make a JSON list, so that no two lists of parts run together. That is a storage format.
    pub(crate) fn joined(parts: impl IntoIterator<Item = Self>) -> Self {
        let parts: Result<Vec<_>, _> = parts.into_iter().map(|part| part.0).collect();
        Self(parts.and_then(|mut parts| match parts.iter().flatten().count() {
            0 => Ok(None),
            found if found < parts.len() => Err("lacks one of its fields"),
            1 => Ok(parts.pop().flatten()),
            _ => Ok(serde_json::to_string(&parts).ok()),
        }))
    }

    pub(crate) fn is_absent(&self) -> bool {
        self.0 == Ok(None)
    }

    pub(crate) fn add(&mut self, key: &[u8]) {
        let problem = match &self.0 {
            Err(_) => return,
            Ok(Some(first)) if first.as_bytes() == key => return,
            Ok(Some(_)) => "is given twice, with different values",
            _ if key.is_empty() => "is empty",
            _ if key.len() > Self::MAX_LEN => "is longer than 255 characters",
            _ if key.iter().fold(false, |any, byte| any | !(0x20..=0x7e).contains(byte)) => {
                "has a character that is not printable ASCII"
            }
            _ => return self.0 = Ok(str::from_utf8(key).ok().map(String::from)),
        };
        self.0 = Err(problem);
    }
}
