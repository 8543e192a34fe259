//! Finds the most specific route pattern that a path matches, in any spelling that a server may take for it.

use std::borrow::Cow;

use matchit::{InsertError, Router};
use percent_encoding::percent_decode_str;

/// A list of route patterns, which matches a path as the layer does.
#[derive(Default)]
pub struct RoutePatterns {
    /// All routes, as they were written.
    exact: Matcher,
    /// The enabled routes, in their normal form.
    normal: Matcher,
    len: usize,
}

impl RoutePatterns {
    /// Adds a pattern under the next index, or says what is wrong with it. A route that is not enabled matches only
    /// its exact spelling.
    pub fn push(&mut self, text: &str, is_enabled: bool) -> Result<(), String> {
        let (route, normal) = (self.len, normal_form(text).path);
        self.len += 1;
        // Other routers' variables would be taken literally, and the route's settings would silently never apply.
        let is_foreign = text.split('/').any(|segment| segment.starts_with([':', '*']));
        if !text.starts_with('/') || is_foreign || text.contains('?') {
            let remedy =
                "a path starts with /, has no query, and names its variables as /payments/{id} or /{*rest}";
            return Err(remedy.into());
        }
        let pattern = |text| Pattern { shape: shape(text), normal_shape: shape(&normal), route, is_enabled };
        self.exact.insert(text, pattern(text)).map_err(|error| error.to_string())?;
        if is_enabled {
            // Of two patterns with one normal form, the first gets the spellings that match neither exactly.
            let _ = self.normal.insert(&normal, pattern(&normal));
        }
        Ok(())
    }

    /// Whether the path matches a pattern just as both are spelled.
    pub fn matches_exactly(&self, path: &str) -> bool {
        self.exact.find(path).is_some()
    }

    /// The index of the most specific pattern that the path matches, in any spelling.
    pub fn find(&self, path: &str) -> Option<usize> {
        if self.len == 0 {
            return None;
        }
        let normal = normal_form(path);
        // Some servers decode an escaped slash before they route.
        let with_slashes = normal.path.contains("%2f").then(|| normal.path.replace("%2f", "/"));
        let with_slashes = with_slashes.as_deref().map(normal_form);
        let has_dots = normal.had_dots || with_slashes.as_ref().is_some_and(|other| other.had_dots);
        let loose = with_slashes.iter().chain([&normal]).filter_map(|form| self.normal.find(&form.path));
        let loose = loose.max_by_key(|pattern| &pattern.normal_shape);
        // Dot segments can lead out of the route that the text of a path matches.
        let exact = self.exact.find(path).filter(|exact| !has_dots || (exact.is_enabled && loose.is_none()));
        Some(loose.into_iter().chain(exact).max_by_key(|pattern| &pattern.normal_shape)?.route)
    }
}

struct NormalForm<'a> {
    path: Cow<'a, str>,
    had_dots: bool,
}

/// A path in lower case, decoded, and without empty segments, dot segments and `;parameters`.
fn normal_form(path: &str) -> NormalForm<'_> {
    let is_plain = |segment: &str| {
        !matches!(segment, "" | "." | "..")
            && segment.bytes().all(|byte| byte.is_ascii() && !matches!(byte, b'A'..=b'Z' | b'%' | b';'))
    };
    if path.split('/').skip(1).all(is_plain) {
        return NormalForm { path: path.into(), had_dots: false };
    }
    let (mut segments, mut had_dots) = (Vec::new(), false);
    for segment in path.split('/') {
        let name = percent_decode_str(segment.split(';').next().unwrap_or_default()).decode_utf8_lossy();
        had_dots |= matches!(&*name, "." | "..");
        match &*name {
            "" | "." => {}
            ".." => _ = segments.pop(),
            name => segments.push(name.to_lowercase().replace('/', "%2f")),
        }
    }
    NormalForm { path: format!("/{}", segments.join("/")).into(), had_dots }
}

#[derive(Default)]
struct Matcher {
    /// Those with no catch-all.
    closed: Router<Pattern>,
    /// The most specific first. Each has a router of its own, since matchit refuses a catch-all beside a variable.
    catch_alls: Vec<(Pattern, Router<()>)>,
}

struct Pattern {
    shape: Vec<Token>,
    normal_shape: Vec<Token>,
    route: usize,
    is_enabled: bool,
}

/// From the least specific to the most. The first token in which two patterns differ decides between them.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Token {
    CatchAll,
    Variable,
    Slash,
    Literal(char),
}

impl Matcher {
    fn insert(&mut self, text: &str, pattern: Pattern) -> Result<(), InsertError> {
        if pattern.shape.last() != Some(&Token::CatchAll) {
            return self.closed.insert(text, pattern);
        }
        match self.catch_alls.binary_search_by(|(other, _)| pattern.shape.cmp(&other.shape)) {
            // Only their variables' names can differ, which matchit reports as a conflict.
            Ok(twin) => self.catch_alls[twin].1.insert(text, ()),
            Err(place) => {
                let mut router = Router::new();
                router.insert(text, ())?;
                self.catch_alls.insert(place, (pattern, router));
                Ok(())
            }
        }
    }

    fn find(&self, path: &str) -> Option<&Pattern> {
        let closed = self.closed.at(path).ok().map(|matched| matched.value);
        let catch_all = (self.catch_alls.iter())
            .take_while(|(pattern, _)| closed.is_none_or(|closed| pattern.shape > closed.shape))
            .find_map(|(pattern, router)| router.at(path).is_ok().then_some(pattern));
        catch_all.or(closed)
    }
}

fn shape(pattern: &str) -> Vec<Token> {
    let (mut rest, mut tokens) = (pattern.chars().peekable(), Vec::new());
    while let Some(character) = rest.next() {
        tokens.push(match character {
            '/' => Token::Slash,
            // A doubled brace stands for itself.
            '{' if rest.next_if_eq(&'{').is_none() => {
                let token = if rest.peek() == Some(&'*') { Token::CatchAll } else { Token::Variable };
                rest.find(|character| *character == '}');
                token
            }
            literal => Token::Literal(literal),
        });
    }
    tokens
}
