//! Lists of header and cookie names, and the built-in ones in `names.txt`.

use std::sync::LazyLock;

use hashbrown::HashSet;

const LISTS: &str = include_str!("names.txt");

pub(super) static IGNORED_HEADERS: LazyLock<NamePatterns> = LazyLock::new(|| built_in("[ignored headers]"));
pub(super) static IGNORED_COOKIES: LazyLock<NamePatterns> = LazyLock::new(|| built_in("[ignored cookies]"));
pub(super) static REQUEST_HEADERS: LazyLock<NamePatterns> = LazyLock::new(|| built_in("[request headers]"));
pub(super) static ACCOUNT_HEADERS: LazyLock<NamePatterns> = LazyLock::new(|| built_in("[account headers]"));

/// The built-in lists of headers and cookies, each with its title. A pattern may start or end with `*`, and one that
/// starts with `!` is an exception.
pub fn built_in_names() -> [(&'static str, Vec<&'static str>); 4] {
    ["[ignored headers]", "[ignored cookies]", "[request headers]", "[account headers]"]
        .map(|title| (title.trim_matches(['[', ']']), section(title).collect()))
}

fn section(title: &str) -> impl Iterator<Item = &'static str> {
    let lines = LISTS.lines().skip_while(move |line| *line != title).skip(1);
    lines.take_while(|line| !line.starts_with('[')).filter(|line| !line.is_empty() && !line.starts_with('#'))
}

fn built_in(title: &str) -> NamePatterns {
    let exceptions = NamePatterns::new(section(title).filter_map(|line| line.strip_prefix('!')));
    NamePatterns {
        exceptions: Some(Box::new(exceptions)),
        ..NamePatterns::new(section(title).filter(|line| !line.starts_with('!')))
    }
}

/// Patterns for names in lower case.
#[derive(Default)]
pub(super) struct NamePatterns {
    exact: HashSet<Box<[u8]>>,
    prefixes: Vec<Box<[u8]>>,
    suffixes: Vec<Box<[u8]>>,
    exceptions: Option<Box<NamePatterns>>,
}

impl NamePatterns {
    pub(super) fn new(patterns: impl IntoIterator<Item: AsRef<str>>) -> Self {
        let mut names = Self::default();
        for pattern in patterns {
            match pattern.as_ref().to_ascii_lowercase().as_bytes() {
                [b'*', suffix @ ..] => names.suffixes.push(suffix.into()),
                [prefix @ .., b'*'] => names.prefixes.push(prefix.into()),
                name => _ = names.exact.insert(name.into()),
            }
        }
        names
    }

    pub(super) fn has_exactly(&self, name: &[u8]) -> bool {
        self.exact.contains(name)
    }

    pub(super) fn covers(&self, name: &[u8]) -> bool {
        // One byte rules most patterns out.
        let has_prefix =
            || self.prefixes.iter().any(|text| text.first() == name.first() && name.starts_with(text));
        let has_suffix =
            || self.suffixes.iter().any(|text| text.last() == name.last() && name.ends_with(text));
        let is_excepted = || self.exceptions.as_ref().is_some_and(|exceptions| exceptions.covers(name));
        self.has_exactly(name) || ((has_prefix() || has_suffix()) && !is_excepted())
    }
}
