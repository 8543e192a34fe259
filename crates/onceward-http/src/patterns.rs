//! Finds the most specific route pattern that a path matches.

use matchit::{InsertError, Router};

#[derive(Default)]
pub(crate) struct Patterns {
    /// Those with no catch-all.
    closed: Router<Pattern>,
    /// The most specific first. Each has a router of its own, since matchit refuses a catch-all beside a variable.
    catch_alls: Vec<(Pattern, Router<()>)>,
}

struct Pattern {
    shape: Vec<Token>,
    route: usize,
}

/// From the least specific to the most. The first token in which two patterns differ decides between them.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Token {
    CatchAll,
    Variable,
    Slash,
    Literal(char),
}

impl Patterns {
    pub(crate) fn insert(&mut self, text: &str, route: usize) -> Result<(), InsertError> {
        let pattern = Pattern { shape: shape(text), route };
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

    pub(crate) fn route_of(&self, path: &str) -> Option<usize> {
        let closed = self.closed.at(path).ok().map(|matched| matched.value);
        let catch_all = (self.catch_alls.iter())
            .take_while(|(pattern, _)| closed.is_none_or(|closed| pattern.shape > closed.shape))
            .find_map(|(pattern, router)| router.at(path).is_ok().then_some(pattern));
        catch_all.or(closed).map(|pattern| pattern.route)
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
