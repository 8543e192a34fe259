//! A client for each `auth_url`, `jwks_url` and `recover_url` in the config.

use std::collections::HashMap;
use std::sync::Arc;

use anyhow::Context;
use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use http::request::Parts;
use onceward::Policy;
use onceward::policy::{Jwt, ScopeSource};
use onceward_http::Caller;

use super::auth;
use super::jwt::Verifier;
use super::upstream::Upstream;
use crate::config::Config;

#[derive(Default)]
pub(super) struct SideClients {
    by_url: HashMap<String, Arc<Upstream>>,
    verifiers: Vec<(Jwt, Arc<Verifier>)>,
}

impl SideClients {
    pub(super) fn new(config: &Config) -> anyhow::Result<Self> {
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

    pub(super) fn for_url(&self, url: &str) -> Option<Arc<Upstream>> {
        self.by_url.get(url).cloned()
    }

    /// Whether any of them asks the application about a client's request.
    pub(super) fn ask_application(&self) -> bool {
        !self.by_url.is_empty()
    }

    pub(super) fn name_caller(&self, source: &ScopeSource, request: &Parts) -> BoxFuture<'static, Caller> {
        match source {
            ScopeSource::AuthUrl(url) => auth::ask(self.for_url(url), request).boxed(),
            ScopeSource::Jwt(jwt) if let Some(verifier) = self.verifier(jwt) => verifier.ask(request).boxed(),
            _ => std::future::ready(auth::unavailable()).boxed(),
        }
    }

    /// How many keys each `jwks_url` gives now.
    pub(super) async fn probe_issuers(&self) -> anyhow::Result<Vec<usize>> {
        futures_util::future::try_join_all(self.verifiers.iter().map(|(_, verifier)| verifier.probe())).await
    }
}
