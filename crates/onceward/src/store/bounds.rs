//! The bounds in a `memory://` URL.

use crate::base::StoreError;

/// How much an in-process store or cache holds.
#[derive(Clone, Copy, Debug)]
pub(super) struct Bounds {
    pub(super) entries: usize,
    pub(super) bytes: usize,
}

impl Bounds {
    /// These bounds, overridden by the URL's `max_entries` and `max_bytes`.
    pub(super) fn with_url(mut self, url: &str) -> Result<Self, StoreError> {
        let bad = |cause: String| {
            StoreError::setup(format!(
                "{cause}; write memory:// or memory://?max_entries=100000&max_bytes=64MiB"
            ))
        };
        let url = url::Url::parse(url).map_err(|error| bad(error.to_string()))?;
        if url.scheme() != "memory" || url.has_host() || !matches!(url.path(), "" | "/") {
            return Err(bad("a memory URL names no host or path".into()));
        }
        for (name, value) in url.query_pairs() {
            let (bound, parsed) = match &*name {
                "max_entries" => (&mut self.entries, value.parse::<u64>().ok()),
                "max_bytes" => (&mut self.bytes, value.parse::<bytesize::ByteSize>().ok().map(|size| size.0)),
                // Memory is volatile anyway.
                "volatile" if value == "true" => continue,
                _ => return Err(bad(format!("unknown option {name:?}"))),
            };
            *bound = parsed
                .and_then(|number| usize::try_from(number).ok())
                .filter(|number| *number > 0)
                .ok_or_else(|| bad(format!("{name} can't be {value:?}")))?;
        }
        Ok(self)
    }
}
