//! The `#[idempotent]` attribute. Use it as `onceward::idempotent`.

mod expand;
mod mutable;
mod options;
mod parameters;
mod settings;

use proc_macro::TokenStream;
use quote::{ToTokens, quote};
use syn::ItemFn;

/// Runs an async function or method once for each key, and gives every retry the first result.
///
/// A function written as returning `Result<T, E>` returns `Result<T, onceward::Error<E>>`. `T` is serializable, and
/// `E` is a `Failure`. Cancelling it is as for the engine call that it expands to: `Call::run`, `run_in` or `run_on`.
///
/// ```
/// use onceward::{Attempt, Engine, idempotent};
///
/// #[idempotent(engine = engine, name = "charge", key = order, ttl = "48h")]
/// async fn charge(engine: &Engine, order: u64, cents: u32, #[attempt] attempt: Attempt) -> std::io::Result<String> {
///     Ok(format!("charged {cents} under {}", attempt.downstream_key()))
/// }
///
/// # #[tokio::main(flavor = "current_thread")]
/// # async fn main() -> Result<(), onceward::BoxError> {
/// let engine = Engine::new(onceward::store::MemoryStore::new());
/// assert_eq!(charge(&engine, 7, 100).await?, charge(&engine, 7, 100).await?);
/// assert!(charge(&engine, 7, 999).await.is_err());
/// # Ok(())
/// # }
/// ```
///
/// | Option | |
/// |---|---|
/// | `engine = expression` | Required. An `Engine`, or what dereferences to one. |
/// | `name = "text"` | Required. The key space; a new name forgets all keys. |
/// | `key = expression` | Required. Any `Display` value. |
/// | `scope = expression` | Any `Display` value that names the caller. |
/// | `skip(a, b)` | Arguments that the fingerprint leaves out, and that may be `&mut`. |
/// | `fingerprint = expression` | A serializable value that counts in place of the arguments. |
/// | `recover = expression` | The hook of `Call::recover`. It may borrow the arguments. |
/// | `resumable` | All its effects are in steps, as in `Operation::resumable`. |
/// | `codec = expression` | The codec of its results. |
/// | `database = expression` | Where to begin the transaction of the `#[transaction]` parameter. |
///
/// These settings are literals, and are named as the methods of `Policy`: `profile`, `ttl`, `lease`, `on_conflict`,
/// `on_error`, `on_unknown`, `use_cache`, `store_body`, `key_format`, `recover_timeout`, `wait_delay`,
/// `wait_multiplier`, `wait_max_duration`, `wait_max_attempts`, `fingerprint_include` and `fingerprint_exclude`.
///
/// | Parameter | The body gets | The caller passes |
/// |---|---|---|
/// | `#[attempt] attempt: Attempt` | its attempt | nothing |
/// | `#[transaction] db: &mut PgConnection` | the connection | `store.join(&mut transaction)` |
/// | the same, with `database` | the connection | nothing |
///
/// The fingerprint covers the other arguments in their order, except `self` and one that is itself the `engine` or
/// the `database`. Their names and patterns play no part.
///
/// A replay does not run the body, so it changes no argument. An argument with `&mut` in its type is therefore a
/// compile error unless it is in `skip`, which may stand beside `fingerprint` for this purpose. The `#[transaction]`
/// and `&mut self` are allowed; a replay does not change `self` either.
#[proc_macro_attribute]
pub fn idempotent(options: TokenStream, item: TokenStream) -> TokenStream {
    let mut function = match syn::parse::<ItemFn>(item) {
        Ok(function) => function,
        Err(error) => {
            let problem = "#[idempotent] goes on an async function or method with a body";
            return syn::Error::new(error.span(), problem).into_compile_error().into();
        }
    };
    let options = options::Options::parse(options.into());
    match options.and_then(|options| expand::expand(&options, function.clone())) {
        Ok(expanded) => expanded.into_token_stream().into(),
        Err(error) => {
            // The function stays, so that an editor still knows it.
            parameters::drop_markers(&mut function.sig);
            let error = error.into_compile_error();
            quote!(#error #function).into()
        }
    }
}
