//! Each route's effective settings, and the layer that each came from.

use onceward::Policy;
use onceward::policy::Origin;
use onceward_proxy::Config;
use serde::Serialize;
use serde_json::Value;

use crate::output::{Table, quoted};

#[derive(Serialize)]
pub(super) struct Explained {
    /// `None` for the requests that match no route.
    path: Option<String>,
    settings: Vec<Setting>,
}

#[derive(Serialize)]
struct Setting {
    name: String,
    value: Value,
    from: String,
}

/// Leaves out the routes whose layers can't be merged, which the check of the config reports.
pub(super) fn explain(config: &Config) -> Vec<Explained> {
    let (policies, none) = (config.policies(), Policy::new());
    let routes = config.routes.iter().map(|route| (Some(route.path.clone()), &route.policy));
    let explain = |(path, policy)| {
        let origins = policies.explain("route", policy).ok()?;
        Some(Explained { path, settings: origins.into_iter().map(Setting::new).collect() })
    };
    routes.chain([(None, &none)]).filter_map(explain).collect()
}

impl Setting {
    fn new(Origin { setting, value, layer }: Origin) -> Self {
        let value = match (&*setting, &*value) {
            ("key.required", "null") => false.into(),
            ("scope" | "previous_scope" | "recover_url", url) if url.contains('@') => {
                "(a URL that may hold a password)".into()
            }
            (_, json) => serde_json::from_str(json).unwrap_or_default(),
        };
        Self { name: setting, value, from: layer }
    }

    fn row(&self) -> Vec<String> {
        let value = match &self.value {
            Value::Null => "-".into(),
            Value::String(text) => quoted(text),
            other => other.to_string(),
        };
        vec![format!("  {}", self.name), value, self.from.clone()]
    }
}

pub(super) fn render(routes: &[Explained]) -> String {
    let section = |route: &Explained| {
        let title = match &route.path {
            Some(path) => format!("Route {}", quoted(path)),
            None if routes.len() > 1 => "All other paths".into(),
            None => "All paths".into(),
        };
        format!("{title}\n{}\n", Table::default().render(route.settings.iter().map(Setting::row)))
    };
    routes.iter().map(section).collect()
}
