//! Settings in three layers: a call site or route, over a named profile, over the defaults.
//!
//! One type, [`Policy`], serves each layer, in code and in files. The layers are merged setting by setting, once,
//! into [`Settings`].
//!
//! ```
//! use std::time::Duration;
//! use onceward::policy::{OnConflict, Policies, Policy};
//!
//! let policies = Policies::new()
//!     .defaults(Policy::new().on_conflict(OnConflict::Wait))
//!     .profile("payments", Policy::new().ttl(Duration::from_secs(48 * 3600)));
//! let settings = policies.resolve("capture", &Policy::new().profile("payments").key_required(true))?;
//! assert_eq!((settings.on_conflict, settings.ttl.as_secs()), (OnConflict::Wait, 48 * 3600));
//! # Ok::<(), onceward::policy::PolicyError>(())
//! ```

mod check;
mod error;
#[cfg(feature = "files")]
mod file;
mod layer;
mod merge;
mod reserved;
mod settings;
mod statuses;
mod values;

use std::collections::BTreeMap;

use serde::Deserialize;

pub use self::error::PolicyError;
#[cfg(feature = "files")]
pub use self::file::read_file;
pub use self::layer::{Policy, Route, filled};
use self::merge::Merge;
pub use self::merge::Origin;
pub use self::reserved::HTTP_OPERATION;
pub(crate) use self::reserved::{INBOX_OPERATION, STEP_OPERATION, check_unreserved};
pub use self::settings::{
    Credentials, FingerprintSettings, Jwt, KeySource, ScopeSource, Settings, WaitSettings,
};
pub use self::statuses::{Code, StatusTable};
pub use self::values::{
    BodyStrategy, Dialect, EmptyBody, KeyFormat, OnConflict, OnError, OnUnknown, Size, Span,
};

/// An application's defaults and named profiles. In a file they are `[defaults]` and `[profiles.NAME]`.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Policies {
    defaults: Policy,
    #[serde(deserialize_with = "layer::or_default")]
    profiles: BTreeMap<String, Policy>,
}

impl Policies {
    /// The built-in defaults, and no profiles.
    pub fn new() -> Self {
        Self::default()
    }

    /// Sets the lowest layer.
    pub fn defaults(self, defaults: Policy) -> Self {
        Self { defaults, ..self }
    }

    /// Adds a profile, which a call site or route selects with [`Policy::profile`].
    pub fn profile(mut self, name: impl Into<String>, policy: Policy) -> Self {
        self.profiles.insert(name.into(), policy);
        self
    }

    /// Reads a `.toml`, `.yaml` or `.yml` file.
    #[cfg(feature = "files")]
    pub fn from_file(path: impl AsRef<std::path::Path>) -> Result<Self, PolicyError> {
        read_file(path.as_ref())
    }

    /// Merges `site` over its profile and the defaults. Errors call the site `place`.
    pub fn resolve(&self, place: &str, site: &Policy) -> Result<Settings, PolicyError> {
        self.merge(place, site, None)?.settings()
    }

    /// Each effective setting of `site`, with the layer that it came from.
    pub fn explain(&self, place: &str, site: &Policy) -> Result<Vec<Origin>, PolicyError> {
        self.merge(place, site, None)?.origins()
    }

    /// Resolves the policy of a function or an inbox. `preset` holds that entry point's own defaults. They beat the
    /// application's, which were written with other entry points in mind, and yield to a profile or call site.
    pub(crate) fn resolve_without_http(
        &self,
        place: &str,
        site: &Policy,
        preset: &Policy,
    ) -> Result<Settings, PolicyError> {
        check::no_http_settings(site).map_err(|problem| PolicyError::new(place, problem))?;
        self.merge(place, site, Some(preset))?.settings()
    }

    /// Checks the layers that no call site may ever select, too.
    pub(crate) fn check(&self) -> Result<(), PolicyError> {
        let profiles = self.profiles.iter().map(|(name, policy)| (profile_place(name), policy));
        for (place, policy) in std::iter::once(("defaults".to_owned(), &self.defaults)).chain(profiles) {
            if policy.profile.is_some() {
                return Err(PolicyError::new(place, "only a route or a call site can select a profile"));
            }
            check::layer(policy).map_err(|problem| PolicyError::new(place, problem))?;
        }
        Ok(())
    }

    fn merge<'a>(
        &'a self,
        place: &str,
        site: &'a Policy,
        preset: Option<&'a Policy>,
    ) -> Result<Merge<'a>, PolicyError> {
        self.check()?;
        check::layer(site).map_err(|problem| PolicyError::new(place, problem))?;
        let mut layers = vec![(place.to_owned(), site)];
        if let Some(name) = &site.profile {
            let profile = self.profiles.get(name).ok_or_else(|| {
                let known = Vec::from_iter(self.profiles.keys());
                PolicyError::new(
                    place,
                    format!("there is no profile {name:?}; define it, or choose among {known:?}"),
                )
            })?;
            layers.push((profile_place(name), profile));
        }
        layers.extend(preset.map(|preset| ("built in".to_owned(), preset)));
        layers.push(("defaults".to_owned(), &self.defaults));
        Ok(Merge::new(layers))
    }
}

fn profile_place(name: &str) -> String {
    format!("profile {name:?}")
}
