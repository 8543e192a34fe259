//! Builds a layer. Every error in its settings is found here, at start-up.

use std::sync::Arc;

use bytes::Bytes;
use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use http::request::Parts;
use http::{HeaderName, Response};
use onceward::policy::{HTTP_OPERATION, KeySource, PolicyError, ScopeSource, Settings, Size};
use onceward::{BoxError, Conflict, ConflictAction, Engine, Operation, Policy, Recovery};

use super::service::IdempotencyLayer;
use crate::flow::Flow;
use crate::protocol::Protocols;
use crate::route::{
    AuthHook, Canonicalizer, HeaderRules, KeyFrom, KeyHook, KeySpaces, Recipe, RecoverHook, RecoverUrlHook,
    RecoveryRequest, Route, RoutePatterns, ScopeFrom, ScopeHook, Table, source_tag,
};
use crate::wire::Budget;

const DEFAULT_BUDGET: usize = 256 << 20;

type ConflictHandler = Arc<dyn Fn(Conflict) -> BoxFuture<'static, ConflictAction> + Send + Sync>;

/// Sets up an [`IdempotencyLayer`].
#[must_use]
pub struct LayerBuilder {
    engine: Engine,
    policy: Policy,
    routes: Vec<(String, Policy)>,
    pub(crate) options: Options,
}

#[derive(Default)]
pub(crate) struct Options {
    keys_optional: bool,
    max_buffered: Option<usize>,
    resumable: bool,
    key: Option<KeyHook>,
    scope: Option<ScopeHook>,
    previous_scope: Option<ScopeHook>,
    recover: Option<RecoverHook>,
    on_conflict: Option<ConflictHandler>,
    recipe: Option<Arc<dyn Recipe>>,
    canonicalizers: Vec<(String, Canonicalizer)>,
    descriptors: Vec<Vec<u8>>,
    /// The clients of a layer that is part of a proxy.
    pub(crate) proxy: Option<(AuthHook, RecoverUrlHook)>,
}

impl IdempotencyLayer {
    /// A layer with the engine's defaults. It requires a key unless they say otherwise.
    pub fn new(engine: &Engine) -> Result<Self, PolicyError> {
        Self::builder(engine).build()
    }

    /// Starts setting up a layer.
    pub fn builder(engine: &Engine) -> LayerBuilder {
        let options = Options::default();
        LayerBuilder { engine: engine.clone(), policy: Policy::new(), routes: Vec::new(), options }
    }
}

impl LayerBuilder {
    /// The policy of requests that match no [`route`](Self::route), over its profile and the engine's defaults.
    pub fn policy(self, policy: Policy) -> Self {
        Self { policy, ..self }
    }

    /// The policy of the paths that match `pattern`, over its profile and the engine's defaults. Patterns are as in
    /// axum, are matched against the whole path, and the most specific wins.
    pub fn route(mut self, pattern: impl Into<String>, policy: Policy) -> Self {
        self.routes.push((pattern.into(), policy));
        self
    }

    /// Lets a request with no key through, where no layer sets `key.required`.
    pub fn keys_optional(mut self) -> Self {
        self.options.keys_optional = true;
        self
    }

    /// Bounds the bytes of all buffered bodies together; beyond it requests are refused as overloaded. It is 256 MiB
    /// by default, or twice the largest `limits` if that is more.
    pub fn max_buffered(mut self, bytes: usize) -> Self {
        self.options.max_buffered = Some(bytes);
        self
    }

    /// Takes the key from the request's head and body, in place of `key.header`, `key.query` and `key.field`.
    pub fn key(mut self, key: impl Fn(&Parts, &[u8]) -> Option<String> + Send + Sync + 'static) -> Self {
        self.options.key = Some(Arc::new(key));
        self
    }

    /// Names the caller, who then has a key space of their own and may change credentials between retries. `None` or
    /// an empty name refuses the request.
    pub fn scope(mut self, scope: impl Fn(&Parts) -> Option<String> + Send + Sync + 'static) -> Self {
        self.options.scope = Some(Arc::new(scope));
        self
    }

    /// Names the caller as an earlier deployment did, so that its keys are still found. Keep it until they have expired.
    pub fn previous_scope(
        mut self,
        scope: impl Fn(&Parts) -> Option<String> + Send + Sync + 'static,
    ) -> Self {
        self.options.previous_scope = Some(Arc::new(scope));
        self
    }

    /// Asks `hook` when an earlier attempt's outcome is unknown. One that fails, panics or takes longer than
    /// `recover_timeout` can't tell.
    pub fn recover<Fut>(mut self, hook: impl Fn(RecoveryRequest) -> Fut + Send + Sync + 'static) -> Self
    where
        Fut: Future<Output = Result<Recovery<Response<Bytes>>, BoxError>> + Send + 'static,
    {
        self.options.recover = Some(Arc::new(move |question| hook(question).boxed()));
        self
    }

    /// Decides what each duplicate in flight does, in place of `on_conflict`.
    pub fn on_conflict<Fut>(mut self, handler: impl Fn(Conflict) -> Fut + Send + Sync + 'static) -> Self
    where
        Fut: Future<Output = ConflictAction> + Send + 'static,
    {
        self.options.on_conflict = Some(Arc::new(move |conflict| handler(conflict).boxed()));
        self
    }

    /// Declares that every handler behind the layer keeps all its effects in steps, as
    /// [`Operation::resumable`] does.
    pub fn resumable(mut self) -> Self {
        self.options.resumable = true;
        self
    }

    /// Under `canonical`, counts a body of this media type as what `canonical` gives, or by its bytes after `None`.
    pub fn canonicalizer(
        mut self,
        media_type: &str,
        canonical: impl Fn(&[u8]) -> Option<Vec<u8>> + Send + Sync + 'static,
    ) -> Self {
        self.options.canonicalizers.push((media_type.into(), Arc::new(canonical)));
        self
    }

    /// Replaces the whole fingerprint recipe.
    pub fn recipe(mut self, recipe: impl Recipe) -> Self {
        self.options.recipe = Some(Arc::new(recipe));
        self
    }

    /// Describes gRPC services by an encoded `FileDescriptorSet` that includes its imports. Their messages are then
    /// compared by meaning, `key.field` works on them, and their streams and reads are known. Call it for each set.
    #[cfg(feature = "grpc")]
    pub fn descriptors(mut self, file_descriptor_set: impl AsRef<[u8]>) -> Self {
        self.options.descriptors.push(file_descriptor_set.as_ref().into());
        self
    }

    /// Merges and checks each route's settings, and makes the layer.
    pub fn build(self) -> Result<IdempotencyLayer, PolicyError> {
        let default_route = self.make_route("the layer", &self.policy)?;
        let (mut routes, mut patterns) = (Vec::new(), RoutePatterns::default());
        for (pattern, policy) in &self.routes {
            let place = format!("route {pattern:?}");
            let route = self.make_route(&place, policy)?;
            patterns
                .push(pattern, route.settings().enabled)
                .map_err(|error| PolicyError::new(place, error))?;
            routes.push(route);
        }
        let all = || routes.iter().chain([&default_route]);
        let table =
            Table::new(&default_route, self.routes.iter().map(|(pattern, _)| &**pattern).zip(&routes));
        let retention = all().map(|route| route.operation.max_retention()).max().unwrap_or_default();
        let key_spaces = KeySpaces::new(&self.engine, table, retention, self.options.proxy.is_some());
        let limits = all().map(|route| route.settings().request_limit.max(route.settings().response_limit));
        let largest = limits.max().unwrap_or_default();
        let budget = Budget::new(self.options.max_buffered.unwrap_or(DEFAULT_BUDGET.max(largest * 2)));
        if budget.max_body_size() < largest {
            let problem =
                format!("it leaves no room for one body of {}; raise it, or lower `limits`", Size(largest));
            return Err(PolicyError::new("max_buffered", problem));
        }
        let protocols = Protocols::new(&self.options.descriptors)?;
        Ok(IdempotencyLayer(Arc::new(Flow {
            default_route,
            routes,
            patterns,
            protocols,
            budget,
            key_spaces,
        })))
    }

    fn make_route(&self, place: &str, policy: &Policy) -> Result<Route, PolicyError> {
        let (options, settings) = (&self.options, self.engine.policies().resolve(place, policy)?);
        let name = settings.operation.clone();
        let mut operation = Operation::new(&self.engine, name.as_deref().unwrap_or(HTTP_OPERATION), settings);
        if let Some(handler) = options.on_conflict.clone() {
            operation = operation.on_conflict(move |conflict| handler(conflict));
        }
        if options.resumable {
            operation = operation.resumable();
        }
        let (settings, fail) = (operation.settings(), |problem| PolicyError::new(place, problem));
        let scope = options.scope_from(&settings.scope, &options.scope).map_err(fail)?;
        let recover = options.recover_hook(settings).map_err(fail)?;
        Ok(Route {
            key: options.key_from(settings).map_err(fail)?,
            key_required: settings.key_required.unwrap_or(!options.keys_optional),
            scope_source: scope.as_ref().map(source_tag),
            scope,
            previous_scope: options
                .scope_from(&settings.previous_scope, &options.previous_scope)
                .map_err(fail)?,
            header_rules: Arc::new(HeaderRules::new(settings, options.proxy.is_some())),
            recipe: options.recipe.clone().filter(|_| settings.fingerprint.enabled),
            canonicalizers: options.canonicalizers.clone(),
            settles_itself: recover.is_some() || options.resumable,
            recover,
            handler_timeout: options.proxy.is_none().then_some(settings.timeout),
            operation,
        })
    }
}

impl Options {
    fn key_from(&self, settings: &Settings) -> Result<KeyFrom, &'static str> {
        Ok(match (&self.key, &settings.key_source) {
            (Some(hook), _) => KeyFrom::Hook(hook.clone()),
            (None, KeySource::Header(names)) => {
                KeyFrom::Header(names.iter().map(|name| header_name(name)).collect::<Result<_, _>>()?)
            }
            (None, KeySource::Query(name)) => KeyFrom::Query(name.clone()),
            (None, KeySource::Field(paths)) => KeyFrom::Field(paths[..].into()),
        })
    }

    fn scope_from(
        &self,
        setting: &Option<ScopeSource>,
        hook: &Option<ScopeHook>,
    ) -> Result<Option<ScopeFrom>, &'static str> {
        Ok(match (setting, hook) {
            (Some(_), Some(_)) => {
                return Err("both a scope setting and a scope closure name the caller; keep one");
            }
            (None, hook) => hook.clone().map(ScopeFrom::Hook),
            (Some(ScopeSource::Header(name)), None) => Some(ScopeFrom::Header(header_name(name)?)),
            (Some(source), None) => {
                let remedy = "scope.auth_url and scope.jwt are for the proxy; use a scope closure";
                let (ask, _) = self.proxy.clone().ok_or(remedy)?;
                Some(ScopeFrom::Client(source.clone(), ask))
            }
        })
    }

    fn recover_hook(&self, settings: &Settings) -> Result<Option<RecoverHook>, &'static str> {
        let Some(url) = settings.recover_url.clone() else { return Ok(self.recover.clone()) };
        let (_, ask) = self.proxy.clone().ok_or("recover_url is for the proxy; use a recover hook")?;
        Ok(Some(Arc::new(move |question| ask(&url, question))))
    }
}

fn header_name(name: &str) -> Result<HeaderName, &'static str> {
    name.parse().map_err(|_| "a header's name is too long")
}
