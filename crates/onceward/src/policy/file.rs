//! Settings from TOML and YAML files.

use std::path::Path;

use serde::de::DeserializeOwned;

use super::error::PolicyError;

/// Reads a `.toml`, `.yaml` or `.yml` file into any type, such as an application's config that holds
/// [`Policies`](super::Policies). An error names the file and the line.
pub fn read_file<T: DeserializeOwned>(path: &Path) -> Result<T, PolicyError> {
    let fail = |problem: &dyn std::fmt::Display| PolicyError::new(path.display().to_string(), problem);
    let text = std::fs::read_to_string(path).map_err(|error| fail(&error))?;
    // The parsers' own excerpts are left out: the line may hold a store's password.
    match path.extension().map(std::ffi::OsStr::to_ascii_lowercase).as_ref().and_then(|end| end.to_str()) {
        Some("toml") => toml::from_str(&text).map_err(|mut error| {
            let before = error.span().and_then(|span| text.get(..span.start)).unwrap_or_default();
            let line = before.matches('\n').count() + 1;
            error.set_input(None);
            fail(&format_args!("line {line}: {}", error.to_string().trim_end().replace('\n', " ")))
        }),
        Some("yaml" | "yml") => serde_saphyr::from_str(&text).map_err(|error| fail(&error.without_snippet())),
        _ => Err(fail(&"the name must end in .toml, .yaml or .yml, which tells the format")),
    }
}
