//! Selects many keys by route, operation and time.

use std::sync::Arc;

use clap::Args;
use http::Method;
use onceward::admin::{Filter, KeyInfo, KeyKind, KeyPage, KeyState};
use onceward::policy::Span;
use onceward::{Clock, Engine, SystemClock, Timestamp};
use onceward_http::proxy::RoutePatterns;

use crate::exit::Exit;

#[derive(Args)]
pub(super) struct Selection {
    /// Only this path, or a pattern such as /payments/{id} or /{*rest}, or a consumer group
    #[arg(long, value_name = "PATH", value_parser = Route::parse)]
    route: Option<Route>,
    /// Only requests with this method
    #[arg(long, value_parser = method)]
    method: Option<Method>,
    /// Only this operation: a function's or a route's, http or inbox
    #[arg(long, value_name = "NAME")]
    operation: Option<String>,
    /// Only keys claimed at or after this time: 2030-01-31T14:00Z, or 2h for two hours ago
    #[arg(long, value_name = "TIME", value_parser = time)]
    since: Option<Timestamp>,
    /// Only keys claimed before this time
    #[arg(long, value_name = "TIME", value_parser = time)]
    until: Option<Timestamp>,
}

#[derive(Clone)]
enum Route {
    Path(Option<Method>, Arc<RoutePatterns>),
    Group(String),
}

impl Route {
    /// Also takes `POST /payments`, as listings show it.
    fn parse(text: &str) -> Result<Self, String> {
        let (method, path) = match text.trim().split_once(' ') {
            Some((name, path)) if path.starts_with('/') => (Some(method(name)?), path),
            _ if text.trim().starts_with('/') => (None, text.trim()),
            _ => return Ok(Self::Group(text.into())),
        };
        let mut patterns = RoutePatterns::default();
        patterns.push(path, true)?;
        Ok(Self::Path(method, Arc::new(patterns)))
    }
}

fn method(text: &str) -> Result<Method, String> {
    text.trim().to_ascii_uppercase().parse().map_err(|_| "write a method, such as POST".into())
}

fn time(text: &str) -> Result<Timestamp, &'static str> {
    let text = text.trim();
    if let Ok(time) = text.parse::<jiff::Timestamp>() {
        return Ok(Timestamp(time.as_millisecond()));
    }
    match text.trim_end_matches(" ago").parse() {
        Ok(Span(ago)) => Ok(Timestamp(SystemClock.now().0 - (Timestamp(0) + ago).0)),
        Err(_) => {
            Err("write a time with its zone, as in 2030-01-31T14:00Z or 2030-01-31T15:00+01:00, or how long \
                       ago it was, as in 30m, 2h or 1d")
        }
    }
}

/// The method and path, if it is a request's record.
pub(super) fn request_line(info: &KeyInfo) -> Option<(&str, &str)> {
    info.route.split_once(' ').filter(|_| info.kind() == KeyKind::Request)
}

impl Selection {
    pub(super) fn is_given(&self) -> bool {
        let Self { route, method, operation, since, until } = self;
        route.is_some() || method.is_some() || operation.is_some() || since.is_some() || until.is_some()
    }

    /// About `limit` keys, oldest first. A page is short only if it is the last.
    pub(super) async fn page(
        &self,
        engine: &Engine,
        state: Option<KeyState>,
        mut cursor: Option<Vec<u8>>,
        limit: usize,
    ) -> anyhow::Result<KeyPage> {
        if let Some((since, until)) = self.since.zip(self.until).filter(|(since, until)| since >= until) {
            return Err(Exit::Usage.because(format!("--since ({since}) is not before --until ({until})")));
        }
        let filter = Filter { state, since: self.since, until: self.until, ..Filter::default() };
        let (mut keys, mut skipped) = (Vec::new(), 0);
        loop {
            // Where few keys match, asking only for the missing number would take many round trips.
            let wanted = (limit - keys.len()).max(skipped.min(1000));
            let page = engine.admin().list(&filter, cursor, wanted).await?;
            let (matching, others): (Vec<_>, Vec<_>) =
                page.keys.into_iter().partition(|info| self.fits(info));
            keys.extend(matching);
            (cursor, skipped) = (page.next, skipped + others.len());
            if cursor.is_none() || keys.len() >= limit {
                keys.sort_by_key(|info| (info.claimed_at, info.id));
                keys.dedup_by_key(|info| info.id);
                return Ok(KeyPage { keys, next: cursor });
            }
        }
    }

    fn fits(&self, info: &KeyInfo) -> bool {
        let request = request_line(info);
        let has_method = |wanted: &Option<Method>| {
            wanted.as_ref().is_none_or(|wanted| request.is_some_and(|(method, _)| wanted == method))
        };
        let has_route = self.route.as_ref().is_none_or(|route| match route {
            Route::Path(method, patterns) => {
                has_method(method) && request.is_some_and(|(_, path)| patterns.matches_exactly(path))
            }
            Route::Group(group) => *group == info.route,
        });
        has_route
            && has_method(&self.method)
            && self.operation.as_ref().is_none_or(|name| *name == info.operation)
    }
}
