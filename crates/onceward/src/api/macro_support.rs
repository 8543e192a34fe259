//! What the expansion of `#[idempotent]` calls. It is no part of the public API.

use std::fmt::Display;

use serde::{Serialize, Serializer};

use crate::base::Refusal;
use crate::format::fingerprint::Fingerprint;
use crate::policy::Policy;
use crate::runtime::{Engine, Operation};

/// One use of the attribute.
pub struct Site {
    name: &'static str,
    resumable: bool,
    policy: fn() -> Policy,
}

impl Site {
    pub const fn new(name: &'static str, resumable: bool, policy: fn() -> Policy) -> Self {
        Self { name, resumable, policy }
    }

    pub fn operation(&'static self, engine: &Engine) -> Result<Operation, Refusal> {
        let (configs, address) = (&engine.0.sites, std::ptr::from_ref(self).addr());
        if let Some(config) = configs.read().get(&address) {
            return Ok(Operation { engine: engine.clone(), config: config.clone() });
        }
        let merged = engine.operation(self.name, (self.policy)());
        let merged = merged.map_err(|error| Refusal::Invalid(error.to_string()))?;
        let operation = if self.resumable { merged.resumable() } else { merged };
        configs.write().insert(address, operation.config.clone());
        Ok(operation)
    }
}

pub fn fingerprint(operation: &Operation, arguments: &impl Serialize) -> Result<Fingerprint, Refusal> {
    operation.fingerprint_of(arguments)
}

/// `Serialize`, with an error that says what to do.
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not serializable, so it can't be part of the fingerprint",
    label = "a retry is compared by this",
    note = "implement `Serialize` for it, or leave the argument out with `#[idempotent(skip(…))]`"
)]
pub trait Argument {
    fn write<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error>;
}

#[diagnostic::do_not_recommend]
impl<T: Serialize + ?Sized> Argument for T {
    fn write<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        self.serialize(serializer)
    }
}

/// Wraps the value, so that a wrong one is not reported in serde's words as well.
pub fn argument<T: Argument + ?Sized>(value: &T) -> impl Serialize {
    struct Checked<'a, T: ?Sized>(&'a T);
    impl<T: Argument + ?Sized> Serialize for Checked<'_, T> {
        fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
            self.0.write(serializer)
        }
    }
    Checked(value)
}

pub fn text(value: &(impl Display + ?Sized)) -> String {
    value.to_string()
}

/// Names the two halves of an alias of `Result`.
#[diagnostic::on_unimplemented(
    message = "an `#[idempotent]` function returns a `Result`, which `{Self}` is not"
)]
pub trait Returned {
    type Value;
    type Failure;
}

impl<T, E> Returned for Result<T, E> {
    type Value = T;
    type Failure = E;
}
