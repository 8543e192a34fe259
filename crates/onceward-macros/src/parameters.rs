//! The function's parameters: which the caller passes, which the engine supplies, and which are fingerprinted.

use proc_macro2::{Span, TokenStream};
use quote::{format_ident, quote};
use syn::spanned::Spanned;
use syn::visit::Visit;
use syn::{
    Attribute, Error, Expr, FnArg, Ident, Pat, PatIdent, PatType, Result, Signature, Type, parse_quote,
};

use crate::mutable;
use crate::options::Options;

const ATTEMPT: &str = "attempt";
const TRANSACTION: &str = "transaction";

#[derive(Default)]
pub(crate) struct Parameters {
    pub(crate) attempt: Option<PatType>,
    pub(crate) connection: Option<PatType>,
    /// The argument that the caller passes in place of the connection.
    pub(crate) unit: Option<Ident>,
    /// The arguments that the fingerprint covers, each with the span for the error if it is not serializable.
    pub(crate) covered: Vec<(Ident, Span)>,
    /// The `let` statements that destructure arguments, after the fingerprint has been taken of their whole values.
    pub(crate) destructuring: TokenStream,
}

impl Parameters {
    /// Classifies the parameters, and leaves only those that the caller passes in the signature.
    pub(crate) fn take(signature: &mut Signature, options: &Options) -> Result<Self> {
        let mut parameters = Self::default();
        let mut unmatched: Vec<_> = options.skip.iter().collect();
        for (position, mut input) in std::mem::take(&mut signature.inputs).into_iter().enumerate() {
            if let FnArg::Typed(parameter) = &mut input {
                let names = bindings(&parameter.pat);
                unmatched.retain(|skipped| !names.contains(skipped));
                if take_marker(parameter, ATTEMPT) {
                    set_once(&mut parameters.attempt, parameter, ATTEMPT)?;
                    continue;
                }
                if take_marker(parameter, TRANSACTION) {
                    set_once(&mut parameters.connection, parameter, TRANSACTION)?;
                    let connection = connection_type(&parameter.ty)?;
                    if options.database.is_some() {
                        continue;
                    }
                    let unit = rename_parameter(parameter, position);
                    *parameter.ty =
                        parse_quote!(impl ::onceward::store::Transaction<Connection = #connection>);
                    parameters.unit = Some(unit);
                } else {
                    if is_covered(&names, options)? {
                        parameters.cover(parameter, position);
                    }
                    if !names.iter().all(|name| options.skip.contains(name)) {
                        mutable::refuse(&parameter.ty, &names, &signature.generics)?;
                    }
                }
            }
            signature.inputs.push(input);
        }
        match unmatched.first() {
            Some(name) => Err(Error::new(name.span(), format!("the function has no argument `{name}`"))),
            None => Ok(parameters),
        }
    }

    fn cover(&mut self, parameter: &mut PatType, position: usize) {
        let place = at(&parameter.pat);
        let name = match (*parameter.pat).clone() {
            Pat::Ident(PatIdent { ident, subpat: None, .. }) => ident,
            pattern => {
                let whole = rename_parameter(parameter, position);
                self.destructuring.extend(quote!(let #pattern = #whole;));
                whole
            }
        };
        self.covered.push((name, place));
    }
}

/// A span for generated code. Its errors are reported at `tokens`, and the user's code can't see its variables.
pub(crate) fn at(tokens: &impl Spanned) -> Span {
    Span::mixed_site().located_at(tokens.span())
}

/// Removes `#[attempt]` and `#[transaction]`, so that a function which failed to expand causes no further errors.
pub(crate) fn drop_markers(signature: &mut Signature) {
    for input in &mut signature.inputs {
        if let FnArg::Typed(parameter) = input {
            take_marker(parameter, ATTEMPT);
            take_marker(parameter, TRANSACTION);
        }
    }
}

fn take_marker(parameter: &mut PatType, marker: &str) -> bool {
    let is_marker = |attribute: &mut Attribute| attribute.path().is_ident(marker);
    parameter.attrs.extract_if(.., is_marker).count() > 0
}

fn set_once(place: &mut Option<PatType>, parameter: &PatType, marker: &str) -> Result<()> {
    match place.replace(parameter.clone()) {
        Some(_) => Err(Error::new_spanned(parameter, format!("only one parameter can be the #[{marker}]"))),
        None => Ok(()),
    }
}

fn connection_type(written: &Type) -> Result<Type> {
    match written {
        Type::Group(group) => connection_type(&group.elem),
        Type::Reference(reference) if reference.mutability.is_some() => Ok((*reference.elem).clone()),
        _ => Err(Error::new_spanned(written, "the body gets a connection; write it as `&mut PgConnection`")),
    }
}

/// Replaces the parameter's pattern with a name that the body can't see.
fn rename_parameter(parameter: &mut PatType, position: usize) -> Ident {
    let name = format_ident!("argument_{position}", span = at(&parameter.pat));
    *parameter.pat = parse_quote!(#name);
    name
}

/// Whether the fingerprint covers an argument. One that only contains the engine is covered, since it may contain
/// the request too.
fn is_covered(names: &[Ident], options: &Options) -> Result<bool> {
    if options.fingerprint.is_some() {
        return Ok(false);
    }
    let handles = [Some(options.engine()?), options.database.as_ref()];
    let is_handle = |name| handles.iter().flatten().any(|handle| is_variable(handle, name));
    let (left_out, others): (Vec<_>, Vec<_>) =
        names.iter().partition(|name| options.skip.contains(name) || is_handle(name));
    match (left_out.first(), others.first()) {
        (Some(name), Some(other)) => {
            let problem = format!(
                "`{name}` and `{other}` are parts of one argument, which counts whole or not at all; \
                 name what counts with `fingerprint = …`"
            );
            Err(Error::new(name.span(), problem))
        }
        (left_out, _) => Ok(left_out.is_none()),
    }
}

fn is_variable(expression: &Expr, name: &Ident) -> bool {
    match expression {
        Expr::Group(group) => is_variable(&group.expr, name),
        Expr::Reference(reference) => is_variable(&reference.expr, name),
        Expr::Path(path) => path.path.is_ident(name),
        _ => false,
    }
}

fn bindings(pattern: &Pat) -> Vec<Ident> {
    struct Bindings(Vec<Ident>);
    impl Visit<'_> for Bindings {
        fn visit_pat_ident(&mut self, binding: &PatIdent) {
            self.0.push(binding.ident.clone());
            syn::visit::visit_pat_ident(self, binding);
        }
    }
    let mut found = Bindings(Vec::new());
    found.visit_pat(pattern);
    found.0
}
