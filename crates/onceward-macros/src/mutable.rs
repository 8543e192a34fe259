//! Refuses `&mut` arguments, which the first call would change and a replay would not.
//!
//! Only the signature is seen, so a `&mut` behind an alias or inside a struct goes unnoticed.

use syn::visit::{self, Visit};
use syn::{
    Error, Generics, Ident, ParenthesizedGenericArguments, Result, Type, TypeReference, WherePredicate,
};

/// Fails if the argument that binds `names` has a `&mut` in its type, or in the bounds of its type parameters.
pub(crate) fn refuse(written: &Type, names: &[Ident], generics: &Generics) -> Result<()> {
    let mut search = Search { generics, visited: Vec::new(), found: false };
    search.visit_type(written);
    if !search.found {
        return Ok(());
    }
    let names = Vec::from_iter(names.iter().map(Ident::to_string)).join(", ");
    let problem = format!(
        "a replay does not run the body, so it would not change this `&mut` argument; \
         return the new value, or add `skip({names})` if callers do not rely on the change"
    );
    Err(Error::new_spanned(written, problem))
}

struct Search<'a> {
    generics: &'a Generics,
    /// A bound may name its own type parameter, so each is followed only once.
    visited: Vec<&'a Ident>,
    found: bool,
}

impl<'a> Search<'a> {
    fn visit_bounds_of(&mut self, name: &'a Ident) {
        if self.visited.contains(&name) {
            return;
        }
        self.visited.push(name);
        for parameter in self.generics.type_params().filter(|parameter| parameter.ident == *name) {
            parameter.bounds.iter().for_each(|bound| self.visit_type_param_bound(bound));
        }
        for predicate in self.generics.where_clause.iter().flat_map(|clause| &clause.predicates) {
            if let WherePredicate::Type(predicate) = predicate
                && matches!(&predicate.bounded_ty, Type::Path(bounded) if bounded.path.is_ident(name))
            {
                predicate.bounds.iter().for_each(|bound| self.visit_type_param_bound(bound));
            }
        }
    }
}

impl<'a> Visit<'a> for Search<'a> {
    fn visit_type(&mut self, written: &'a Type) {
        match written {
            Type::Reference(TypeReference { mutability: Some(_), .. }) => self.found = true,
            // A `&mut` among a callback's parameters is not borrowed from the caller.
            Type::FnPtr(_) => {}
            Type::Path(path) if let Some(name) = path.path.get_ident() => self.visit_bounds_of(name),
            _ => visit::visit_type(self, written),
        }
    }

    /// These belong to `Fn(…)`, `FnMut(…)` and `FnOnce(…)`, which are callbacks too.
    fn visit_parenthesized_generic_arguments(&mut self, _: &'a ParenthesizedGenericArguments) {}
}
