//! The name of the records' table, and the migrations that bring its schema up to date.

use onceward::store::StoreError;

pub(crate) const DEFAULT_NAME: &str = "onceward_records";

/// Leaves room for the suffixes of indexes and functions within PostgreSQL's 63 bytes.
const MAX_TABLE_LEN: usize = 48;
const MAX_SCHEMA_LEN: usize = 63;

/// The table that holds the records: `onceward_records` in the connection's own schema, by default.
///
/// Its indexes, its functions and the table with the schema's version have names that start with its name.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Table {
    pub(crate) name: String,
    pub(crate) schema: Option<String>,
}

impl Default for Table {
    fn default() -> Self {
        Self { name: DEFAULT_NAME.into(), schema: None }
    }
}

impl Table {
    /// A table of this name: up to 48 ASCII letters, digits and underscores, with no digit first.
    pub fn new(name: &str) -> Result<Self, StoreError> {
        Ok(Self { name: identifier("table", name, MAX_TABLE_LEN)?, schema: None })
    }

    /// Puts it in this schema (on MySQL, this database), which must exist. SQLite has no schemas.
    pub fn in_schema(self, schema: &str) -> Result<Self, StoreError> {
        Ok(Self { schema: Some(identifier("schema", schema, MAX_SCHEMA_LEN)?), ..self })
    }

    /// The quoted and qualified name of the table, or of the companion with this suffix.
    pub(crate) fn quoted(&self, quote: char, suffix: &str) -> String {
        let schema = self.schema.as_ref().map(|schema| format!("{quote}{schema}{quote}."));
        format!("{}{quote}{}{suffix}{quote}", schema.unwrap_or_default(), self.name)
    }

    /// The query of a URL that selects it.
    pub(crate) fn query(&self) -> String {
        match &self.schema {
            Some(schema) => format!("?schema={schema}&table={}", self.name),
            None if *self == Self::default() => String::new(),
            None => format!("?table={}", self.name),
        }
    }
}

fn identifier(what: &str, text: &str, max_len: usize) -> Result<String, StoreError> {
    let valid = text.len() <= max_len
        && text.starts_with(|first: char| !first.is_ascii_digit())
        && text.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_');
    if valid {
        return Ok(text.to_owned());
    }
    Err(StoreError::setup(format!(
        "{text:?} can't be the name of a {what}: use 1 to {max_len} ASCII letters, digits and underscores, \
         with no digit first"
    )))
}

/// A dialect's schema for one table.
pub(crate) struct Schema {
    /// The table that lists the applied versions.
    pub(crate) versions: String,
    /// Migration n leads to version n + 1. A released one never changes, and each is harmless when it runs twice.
    pub(crate) migrations: Vec<String>,
}

impl Schema {
    /// The query for the stored version.
    pub(crate) fn version_query(&self) -> String {
        format!("SELECT coalesce(max(version), 0) FROM {}", self.versions)
    }

    /// The script that brings a schema of version `found` up to date, unless it is.
    pub(crate) fn upgrade(&self, found: i64) -> Result<Option<String>, StoreError> {
        let known = self.migrations.len();
        match usize::try_from(found) {
            Ok(found) if found == known => Ok(None),
            Ok(found) if found < known => Ok(Some(self.script(found))),
            _ => Err(StoreError::setup(format!(
                "its schema has version {found}, which is newer than this program's {known}: upgrade Onceward"
            ))),
        }
    }

    /// The statements that follow version `from`.
    pub(crate) fn script(&self, from: usize) -> String {
        let versions = &self.versions;
        let mut script = format!("CREATE TABLE IF NOT EXISTS {versions} (version BIGINT PRIMARY KEY);\n");
        for (version, migration) in (1..).zip(&self.migrations).skip(from) {
            script += &format!(
                "\n{}\n\nINSERT INTO {versions} (version) SELECT version FROM (SELECT {version} AS version) AS step\n\
                 WHERE version NOT IN (SELECT version FROM {versions});\n",
                migration.trim()
            );
        }
        script
    }
}
