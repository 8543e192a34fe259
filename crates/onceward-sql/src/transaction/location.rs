//! Compares two stores' locations as text, for a joined transaction, which can't wait for a probe.

use std::fs::canonicalize;

/// The parts of a SQL store's location that do not depend on the route to its server.
struct Location<'a> {
    scheme: &'a str,
    /// On SQLite the file. It is empty where the server chooses.
    database: &'a str,
    schema: Option<&'a str>,
    table: Option<&'a str>,
}

impl<'a> Location<'a> {
    fn parse(location: &'a str) -> Option<Self> {
        let (scheme, rest) = location.split_once("://")?;
        let cut = |text: &'a str, marker: &str| {
            text.rsplit_once(marker).map_or((text, None), |(before, value)| (before, Some(value)))
        };
        let (rest, table) = cut(rest, if rest.contains("?schema=") { "&table=" } else { "?table=" });
        let (path, schema) = cut(rest, "?schema=");
        let table = table.filter(|name| *name != crate::common::table::DEFAULT_NAME);
        let name = path.rsplit('/').next().unwrap_or_default();
        Some(match scheme {
            "sqlite" => Self { scheme, database: path, schema, table },
            "mysql" => Self { scheme, database: schema.unwrap_or(name), schema: None, table },
            _ => Self { scheme, database: name, schema, table },
        })
    }

    fn may_share_database(&self, other: &Self) -> bool {
        if self.scheme == "sqlite" {
            let files = canonicalize(self.database).ok().zip(canonicalize(other.database).ok());
            return files.is_some_and(|(ours, theirs)| ours == theirs);
        }
        self.database == other.database || self.database.is_empty() || other.database.is_empty()
    }
}

/// Whether two locations can be one table. Hosts and ports do not count, since a server can have many of each.
pub(super) fn may_be_same(ours: &str, theirs: &str) -> bool {
    ours == theirs
        || Location::parse(ours).zip(Location::parse(theirs)).is_some_and(|(ours, theirs)| {
            (ours.scheme, ours.table) == (theirs.scheme, theirs.table)
                && ours.schema.zip(theirs.schema).is_none_or(|(ours, theirs)| ours == theirs)
                && ours.may_share_database(&theirs)
        })
}

#[cfg(test)]
mod tests {
    use super::may_be_same;

    #[test]
    fn only_what_names_the_table_counts() {
        for (ours, theirs, expected) in [
            ("postgres://db:5432/shop", "postgres:///run/postgresql:6432/shop", true),
            ("postgres://db:5432/shop", "postgres://db:5432/", true),
            ("postgres://db:5432/shop", "postgres://db:5432/shop?schema=public&table=onceward_records", true),
            ("postgres://db:5432/shop?schema=a&table=t", "postgres://db:5432/shop?schema=b&table=t", false),
            ("mysql://db:3306/shop?table=t", "mysql://db:3306/other?schema=shop&table=t", true),
            ("mysql://db:3306/shop?table=t", "mysql://db:3306/shop?schema=other&table=t", false),
            ("mysql://db:3306/shop", "postgres://db:3306/shop", false),
            ("mysql://db:3306/shop", "", false),
        ] {
            assert_eq!(may_be_same(ours, theirs), expected, "{ours} and {theirs}");
        }
    }
}
