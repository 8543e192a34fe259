//! The requests that the proxy makes of its own accord, to an `auth_url`, a `jwks_url` or a `recover_url`.
//!
//! [`SideClients`] keeps one client for each such URL in the config. The layer calls it to identify a caller, or to
//! learn the outcome of an unknown key.

mod auth;
mod client;
mod grpc;
mod jwks;
mod jwt;
pub(crate) mod recover;

use std::collections::HashMap;
use std::sync::Arc;

use anyhow::Context;
use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use http::request::Parts;
use onceward::Policy;
use onceward::policy::{Jwt, ScopeSource};
use onceward_http::Caller;

pub(crate) use self::client::Peer;
use self::jwt::Verifier;
use crate::config::Config;
use crate::upstream::Upstream;

#[derive(Default)]
pub(crate) struct SideClients {
    by_url: HashMap<String, Arc<Upstream>>,
    verifiers: Vec<(Jwt, Arc<Verifier>)>,
}

impl SideClients {
    pub(crate) fn new(config: &Config) -> anyhow::Result<Self> {
        let (policies, mut clients) = (config.policies(), Self::default());
        let routes =
            config.routes.iter().map(|route| (format!("route {:?}", route.path), route.policy.clone()));
        for (place, policy) in routes.chain([("defaults".into(), Policy::new())]) {
            let settings = policies.resolve(&place, &policy)?;
            for (name, source) in [("scope", settings.scope), ("previous_scope", settings.previous_scope)] {
                match source {
                    Some(ScopeSource::AuthUrl(url)) => {
                        clients.add(url).with_context(|| format!("{place}: {name}.auth_url"))?
                    }
                    Some(ScopeSource::Jwt(jwt)) if clients.verifier(&jwt).is_none() => {
                        let verifier = Verifier::new(&jwt).with_context(|| format!("{place}: {name}.jwt"))?;
                        clients.verifiers.push((jwt, Arc::new(verifier)));
                    }
                    _ => {}
                }
            }
            if let Some(url) = settings.recover_url {
                clients.add(url).with_context(|| format!("{place}: recover_url"))?;
            }
        }
        Ok(clients)
    }

    fn add(&mut self, url: String) -> anyhow::Result<()> {
        if !self.by_url.contains_key(&url) {
            self.by_url.insert(url.clone(), Upstream::new(&url)?);
        }
        Ok(())
    }

    fn verifier(&self, wanted: &Jwt) -> Option<Arc<Verifier>> {
        self.verifiers.iter().find(|(settings, _)| settings == wanted).map(|(_, verifier)| verifier.clone())
    }

    pub(crate) fn for_url(&self, url: &str) -> Option<Arc<Upstream>> {
        self.by_url.get(url).cloned()
    }

    /// Whether any of them asks the application about a client's request.
    pub(crate) fn calls_application(&self) -> bool {
        !self.by_url.is_empty()
    }

    pub(crate) fn name_caller(&self, source: &ScopeSource, request: &Parts) -> BoxFuture<'static, Caller> {
        match source {
            ScopeSource::AuthUrl(url) => auth::ask(self.for_url(url), request).boxed(),
            ScopeSource::Jwt(jwt) if let Some(verifier) = self.verifier(jwt) => verifier.ask(request).boxed(),
            _ => std::future::ready(auth::unavailable()).boxed(),
        }
    }

    pub(crate) async fn probe_issuers(&self) -> anyhow::Result<usize> {
        let fetches = self.verifiers.iter().map(|(_, verifier)| verifier.keys.current());
        Ok(futures_util::future::try_join_all(fetches).await?.iter().map(|keys| keys.len()).sum())
    }
}
