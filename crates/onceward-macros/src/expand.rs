//! Rewrites the function's body as one call of the engine, with the original body as the operation.

use proc_macro2::{Span, TokenStream};
use quote::{quote, quote_spanned};
use syn::{Error, Expr, GenericArgument, ItemFn, PathArguments, Result, ReturnType, Type, parse_quote};

use crate::options::Options;
use crate::parameters::{Parameters, at};

/// The longest tuple that serde can serialize.
const MAX_TUPLE_LEN: usize = 16;

pub(crate) fn expand(options: &Options, mut function: ItemFn) -> Result<ItemFn> {
    let (engine, name, key) = (options.engine()?, options.name()?, options.key()?);
    if function.sig.asyncness.is_none() {
        return Err(Error::new_spanned(function.sig.fn_token, "#[idempotent] needs an `async fn`"));
    }
    let ReturnType::Type(_, written) = function.sig.output.clone() else {
        let problem = "it must return a Result; if it can't fail, write `-> Result<(), Infallible>`";
        return Err(Error::new_spanned(&function.sig.ident, problem));
    };
    let parameters = Parameters::take(&mut function.sig, options)?;
    let (value, failure) = result_types(&written);
    function.sig.output = parse_quote!(-> ::core::result::Result<#value, ::onceward::Error<#failure>>);

    let (settings, resumable) = (&options.settings, options.resumable.is_some());
    let engine = quote_spanned!(at(engine)=> &(#engine));
    let fingerprint = fingerprint(options, &parameters);
    let (destructuring, key) = (&parameters.destructuring, text(key));
    let scope = options.scope.as_ref().map(text);
    let (scope, recover, codec) = (Vec::from_iter(scope), options.recover.iter(), options.codec.iter());
    let scoped = (!scope.is_empty()).then(|| quote_spanned!(Span::mixed_site()=> .scope(&scope)));
    let database = options.database.iter().map(|database| quote_spanned!(at(database)=> (#database).clone()));
    let run = run(options, &parameters, &function, &written)?;
    let body = quote_spanned!(Span::mixed_site()=> {
        let operation = {
            static SITE: ::onceward::__macro::Site =
                ::onceward::__macro::Site::new(#name, #resumable, || ::onceward::Policy::new() #settings);
            SITE.operation(#engine)?
        };
        let fingerprint = ::onceward::__macro::fingerprint(&operation, &#fingerprint)?;
        #destructuring
        let key = #key;
        #(let scope = #scope;)*
        #(let database = #database;)*
        operation.call(&key).fingerprint(fingerprint) #scoped #(.recover(#recover))* #(.codec(#codec))* #run.await
    });
    *function.block = syn::parse2(body)?;
    Ok(function)
}

/// The call of `run`, `run_in` or `run_on`, with the body as its operation.
fn run(options: &Options, parameters: &Parameters, function: &ItemFn, written: &Type) -> Result<TokenStream> {
    let attempt = parameters.attempt.as_ref().map_or(quote!(_), |attempt| quote!(#attempt));
    // Moved arguments need not be `Sync`. They are borrowed only if a recover hook may need them too.
    let capture = options.recover.is_none().then(|| quote!(move));
    let (statements, place) = (&function.block.stmts, at(written));
    // An async closure's return type does not guide the coercions in its body. An earlier `return` does.
    let body = quote_spanned!(Span::mixed_site()=> {
        if let ::core::option::Option::Some(never) = ::core::option::Option::None::<#written> {
            return never;
        }
        #(#statements)*
    });
    let Some(connection) = &parameters.connection else {
        if let Some(database) = &options.database {
            let problem =
                "add the parameter that gets its connection: `#[transaction] db: &mut PgConnection`";
            return Err(Error::new_spanned(database, problem));
        }
        return Ok(quote_spanned!(place=> .run(async #capture |#attempt| #body)));
    };
    if let Some(resumable) = &options.resumable {
        let problem = "a transactional function has no steps to resume, since a crash rolls all of it back";
        return Err(Error::new(resumable.span(), problem));
    }
    let operation = quote!(async #capture |#connection, #attempt| #body);
    Ok(match &parameters.unit {
        Some(unit) => quote_spanned!(place=> .run_in(#unit, #operation)),
        None => quote_spanned!(place=> .run_on(&database, #operation)),
    })
}

/// What counts in the fingerprint: the given value, or else a tuple of the covered arguments.
fn fingerprint(options: &Options, parameters: &Parameters) -> TokenStream {
    if let Some(value) = &options.fingerprint {
        return quote_spanned!(at(value)=> ::onceward::__macro::argument(&(#value)));
    }
    let argument = |(name, place): &(_, Span)| quote_spanned!(*place=> ::onceward::__macro::argument(&#name));
    let mut parts: Vec<_> = parameters.covered.iter().map(argument).collect();
    while parts.len() > MAX_TUPLE_LEN {
        parts = parts.chunks(MAX_TUPLE_LEN).map(|chunk| quote!((#(#chunk,)*))).collect();
    }
    quote!((#(#parts,)*))
}

fn text(value: &Expr) -> TokenStream {
    quote_spanned!(at(value)=> ::onceward::__macro::text(&(#value)))
}

/// The `T` and `E` of a result type. They are copied if they are written out, which reads well in documentation,
/// and otherwise they are found through a trait.
fn result_types(result: &Type) -> (TokenStream, TokenStream) {
    if let Type::Path(path) = result
        && let Some(last) = path.path.segments.last().filter(|last| last.ident == "Result")
        && let PathArguments::AngleBracketed(generics) = &last.arguments
        && let [GenericArgument::Type(value), GenericArgument::Type(failure)] =
            Vec::from_iter(&generics.args)[..]
    {
        return (quote!(#value), quote!(#failure));
    }
    let parts = quote_spanned!(at(result)=> <#result as ::onceward::__macro::Returned>);
    (quote!(#parts::Value), quote!(#parts::Failure))
}
