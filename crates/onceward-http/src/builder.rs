//! Setting the layer up. All that can be wrong is found here, at start-up.

use std::sync::Arc;

use bytes::Bytes;
use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use http::request::Parts;
use http::{HeaderName, Response};
use onceward::policy::{KeySource, PolicyError, ScopeSource, Settings, Size};
use onceward::{BoxError, Conflict, ConflictAction, Engine, Operation, Policy, Recovery};

use crate::binding::Rules;
use crate::budget::Budget;
use crate::grpc::{Methods, Protocol};
use crate::guard::{DEFAULT_OPERATION, Guard, KeyFrom, Route, ScopeFrom};
use crate::hooks::{AuthHook, Canonicalizer, KeyHook, RecoverHook, RecoverUrlHook, ScopeHook};
use crate::key_space::{KeySpaces, Table, source_tag};
use crate::patterns::Patterns;
use crate::request::Fingerprinter;
use crate::{Caller, IdempotencyLayer, Recipe, RecoveryRequest};

const DEFAULT_BUDGET: usize = 256 << 20;

type ConflictHandler = Arc<dyn Fn(Conflict) -> BoxFuture<'static, ConflictAction> + Send + Sync>;

/// Sets up an [`IdempotencyLayer`].
#[must_use]
pub struct LayerBuilder {
    engine: Engine,
    policy: Policy,
    routes: Vec<(String, Policy)>,
    options: Options,
}

#[derive(Default)]
struct Options {
    keys_optional: bool,
    max_buffered: Option<usize>,
    resumable: bool,
    inner_timeout: bool,
    is_only_layer: bool,
    key: Option<KeyHook>,
    scope: Option<ScopeHook>,
    previous_scope: Option<ScopeHook>,
    auth: Option<AuthHook>,
    recover: Option<RecoverHook>,
    recover_url: Option<RecoverUrlHook>,
    on_conflict: Option<ConflictHandler>,
    recipe: Option<Arc<dyn Recipe>>,
    canonicalizers: Vec<(String, Canonicalizer)>,
    descriptors: Vec<Vec<u8>>,
}

impl LayerBuilder {
    pub(crate) fn new(engine: &Engine) -> Self {
        Self {
            engine: engine.clone(),
            policy: Policy::new(),
            routes: Vec::new(),
            options: Options::default(),
        }
    }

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

    /// Leaves `timeout` to the service inside, such as a proxy that restarts it with each byte from its upstream.
    pub fn inner_timeout(mut self) -> Self {
        self.options.inner_timeout = true;
        self
    }

    /// Declares that the layer sees all requests of its namespace, and forwards no hop-by-hop header, as a
    /// proxy's does. See [`IdempotencyLayer::start`].
    pub fn only_layer(mut self) -> Self {
        self.options.is_only_layer = true;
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

    /// Names callers for `scope.auth_url` and `scope.jwt`; the layer has no HTTP client. It is given that setting.
    pub fn auth_client<Fut>(
        mut self,
        ask: impl Fn(&ScopeSource, &Parts) -> Fut + Send + Sync + 'static,
    ) -> Self
    where
        Fut: Future<Output = Caller> + Send + 'static,
    {
        self.options.auth = Some(Arc::new(move |source, request| ask(source, request).boxed()));
        self
    }

    /// Makes the calls that `recover_url` asks for. It is given that URL.
    pub fn recover_client<Fut>(
        mut self,
        ask: impl Fn(&str, RecoveryRequest) -> Fut + Send + Sync + 'static,
    ) -> Self
    where
        Fut: Future<Output = Result<Recovery<Response<Bytes>>, BoxError>> + Send + 'static,
    {
        self.options.recover_url = Some(Arc::new(move |url, question| ask(url, question).boxed()));
        self
    }

    /// Merges and checks each route's settings, and makes the layer.
    pub fn build(self) -> Result<IdempotencyLayer, PolicyError> {
        let mut routes = vec![self.make_route("the layer", &self.policy)?];
        let mut patterns = Patterns::default();
        for (pattern, policy) in &self.routes {
            let place = format!("route {pattern:?}");
            // These would be taken literally, and the route's settings would silently never apply.
            let is_foreign = pattern.split('/').any(|segment| segment.starts_with([':', '*']));
            if !pattern.starts_with('/') || is_foreign || pattern.contains('?') {
                let remedy = "a path starts with /, has no query, and names its variables as /payments/{id} or /{*rest}";
                return Err(PolicyError::new(place, remedy));
            }
            let route = self.make_route(&place, policy)?;
            let inserted = patterns.insert(pattern, routes.len(), route.settings().enabled);
            inserted.map_err(|error| PolicyError::new(&place, error))?;
            routes.push(route);
        }
        let table =
            Table::new(&routes[0], self.routes.iter().map(|(pattern, _)| &**pattern).zip(&routes[1..]));
        let retention = routes.iter().map(|route| route.operation.max_retention()).max().unwrap_or_default();
        let key_spaces = KeySpaces::new(&self.engine, table, retention, self.options.is_only_layer);
        let limits =
            routes.iter().map(|route| route.settings().request_limit.max(route.settings().response_limit));
        let largest = limits.max().unwrap_or_default();
        let budget = Budget::new(self.options.max_buffered.unwrap_or(DEFAULT_BUDGET.max(largest * 2)));
        if budget.largest_body() < largest {
            let problem =
                format!("it leaves no room for one body of {}; raise it, or lower `limits`", Size(largest));
            return Err(PolicyError::new("max_buffered", problem));
        }
        let fingerprinter = Fingerprinter::new(self.options.recipe, self.options.canonicalizers);
        let patterns = (routes.len() > 1).then_some(patterns);
        let methods = Methods::from_descriptors(&self.options.descriptors)?;
        let for_each_protocol =
            |route: &Route| Protocol::ALL.map(|protocol| Route { protocol, ..route.clone() });
        let routes = routes.iter().map(for_each_protocol).collect();
        Ok(IdempotencyLayer(Arc::new(Guard { routes, patterns, budget, fingerprinter, methods, key_spaces })))
    }

    fn make_route(&self, place: &str, policy: &Policy) -> Result<Route, PolicyError> {
        let (options, settings) = (&self.options, self.engine.policies().resolve(place, policy)?);
        let fail = |problem| PolicyError::new(place, problem);
        let key = options.key_from(&settings).map_err(fail)?;
        let scope = options.scope_from(&settings.scope, &options.scope).map_err(fail)?;
        let previous_scope =
            options.scope_from(&settings.previous_scope, &options.previous_scope).map_err(fail)?;
        let header_rules = Arc::new(Rules::new(&settings, options.is_only_layer));
        let recover = options.recover_hook(&settings).map_err(fail)?;
        let key_required = settings.key_required.unwrap_or(!options.keys_optional);
        let handler_timeout = (!options.inner_timeout).then_some(settings.timeout);
        let name = settings.operation.clone();
        let mut operation =
            Operation::new(&self.engine, name.as_deref().unwrap_or(DEFAULT_OPERATION), settings);
        if let Some(handler) = options.on_conflict.clone() {
            operation = operation.on_conflict(move |conflict| handler(conflict));
        }
        if options.resumable {
            operation = operation.resumable();
        }
        let settles_itself = recover.is_some() || options.resumable;
        Ok(Route {
            protocol: Protocol::Http,
            operation,
            key,
            key_required,
            scope_source: scope.as_ref().map(source_tag),
            scope,
            previous_scope,
            header_rules,
            recover,
            settles_itself,
            handler_timeout,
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
                let ask = self
                    .auth
                    .clone()
                    .ok_or("scope.auth_url and scope.jwt are for the proxy; use a scope closure")?;
                Some(ScopeFrom::Client(source.clone(), ask))
            }
        })
    }

    fn recover_hook(&self, settings: &Settings) -> Result<Option<RecoverHook>, &'static str> {
        let Some(url) = settings.recover_url.clone() else { return Ok(self.recover.clone()) };
        let ask = self.recover_url.clone().ok_or("recover_url is for the proxy; use a recover hook")?;
        Ok(Some(Arc::new(move |question| ask(&url, question))))
    }
}

fn header_name(name: &str) -> Result<HeaderName, &'static str> {
    name.parse().map_err(|_| "a header's name is too long")
}
