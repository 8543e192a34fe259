//! What a proxy needs of the layer, and an application does not.

use std::sync::Arc;

use bytes::Bytes;
use futures_util::FutureExt;
use http::Response;
use http::request::Parts;
use onceward::policy::{PolicyError, ScopeSource};
use onceward::store::StoreError;
use onceward::{BoxError, Recovery};

use crate::layer::{IdempotencyLayer, LayerBuilder};
use crate::request::unknown_scope;
pub use crate::route::RoutePatterns;
use crate::route::{Caller, RecoveryRequest};

/// Makes the layer a proxy's. Such a layer sees all requests of its namespace, and ignores hop-by-hop headers, which
/// must not be forwarded. It leaves `timeout` to the service inside, which can restart it with each upstream byte.
///
/// The layer has no HTTP client. `name_caller` is given a route's `scope.auth_url` or `scope.jwt`, and `recover` its
/// `recover_url`.
pub fn configure<Named, Recovered>(
    mut builder: LayerBuilder,
    name_caller: impl Fn(&ScopeSource, &Parts) -> Named + Send + Sync + 'static,
    recover: impl Fn(&str, RecoveryRequest) -> Recovered + Send + Sync + 'static,
) -> LayerBuilder
where
    Named: Future<Output = Caller> + Send + 'static,
    Recovered: Future<Output = Result<Recovery<Response<Bytes>>, BoxError>> + Send + 'static,
{
    builder.options.proxy = Some((
        Arc::new(move |source, request| name_caller(source, request).boxed()),
        Arc::new(move |url, request| recover(url, request).boxed()),
    ));
    builder
}

/// Compares the key spaces of a proxy's layer with those that the store knows of. With `dry_run` it writes nothing.
///
/// It says how many other sets of routes may still have keys. The inner error refuses a change of scope that would
/// lose some of them.
pub async fn check_key_spaces(
    layer: &IdempotencyLayer,
    dry_run: bool,
) -> Result<Result<usize, PolicyError>, StoreError> {
    let others = layer.0.key_spaces.start(dry_run).await?;
    for other in others.iter().filter(|other| other.is_earlier) {
        for path in other.table.sample_paths().chain(layer.0.key_spaces.table.sample_paths()) {
            if let Some(problem) = unknown_scope(layer.0.route_at(path), other, path) {
                return Ok(Err(PolicyError::new(format!("the path {path}"), problem)));
            }
        }
    }
    Ok(Ok(others.len()))
}
