//! Parses the options between the attribute's parentheses.

use proc_macro2::{Span, TokenStream};
use syn::meta::ParseNestedMeta;
use syn::parse::{Parse, Parser};
use syn::{Error, Expr, Ident, LitStr, Result, Token};

use crate::settings;

const OPTION_NAMES: &str = "engine, name, key, scope, skip, fingerprint, recover, resumable, codec, database";

#[derive(Default)]
pub(crate) struct Options {
    engine: Option<Expr>,
    name: Option<LitStr>,
    key: Option<Expr>,
    pub(crate) scope: Option<Expr>,
    pub(crate) skip: Vec<Ident>,
    pub(crate) fingerprint: Option<Expr>,
    pub(crate) recover: Option<Expr>,
    pub(crate) resumable: Option<Ident>,
    pub(crate) codec: Option<Expr>,
    pub(crate) database: Option<Expr>,
    /// Calls of `Policy`'s methods.
    pub(crate) settings: TokenStream,
    given: Vec<Ident>,
}

impl Options {
    pub(crate) fn parse(tokens: TokenStream) -> Result<Self> {
        let mut options = Self::default();
        syn::meta::parser(|option| options.add(&option)).parse2(tokens)?;
        let is_filter = |given: &&Ident| *given == "fingerprint_include" || *given == "fingerprint_exclude";
        if let Some(second) = options.given.iter().filter(is_filter).nth(1) {
            let problem = "`fingerprint_include` and `fingerprint_exclude` are both set; keep one";
            return Err(Error::new(second.span(), problem));
        }
        Ok(options)
    }

    pub(crate) fn engine(&self) -> Result<&Expr> {
        required(&self.engine, "engine = …", "an expression for the Engine, such as `self.engine`")
    }

    pub(crate) fn name(&self) -> Result<&LitStr> {
        required(&self.name, "name = \"…\"", "a fixed name for its keys, so that a rename forgets none")
    }

    pub(crate) fn key(&self) -> Result<&Expr> {
        required(&self.key, "key = …", "an expression over the arguments, such as `order.id`")
    }

    fn add(&mut self, option: &ParseNestedMeta<'_>) -> Result<()> {
        let name = option.path.require_ident()?.clone();
        if self.given.contains(&name) {
            return Err(option.error(format!("`{name}` is given twice; keep one")));
        }
        let expression = || option.value()?.parse::<Expr>().map(Some);
        match name.to_string().as_str() {
            "engine" => self.engine = expression()?,
            "key" => self.key = expression()?,
            "scope" => self.scope = expression()?,
            "fingerprint" => self.fingerprint = expression()?,
            "recover" => self.recover = expression()?,
            "codec" => self.codec = expression()?,
            "database" => self.database = expression()?,
            "name" => self.name = Some(settings::name(option.value()?)?),
            "resumable" => self.resumable = Some(name.clone()),
            "skip" => {
                let names;
                syn::parenthesized!(names in option.input);
                self.skip.extend(names.parse_terminated(Ident::parse, Token![,])?);
            }
            _ => match settings::parse(&name, option)? {
                Some(call) => self.settings.extend(call),
                None => {
                    let known = format!("{OPTION_NAMES}, {}", settings::names());
                    return Err(option.error(format!("there is no option `{name}`; choose among {known}")));
                }
            },
        }
        self.given.push(name);
        Ok(())
    }
}

fn required<'a, T>(option: &'a Option<T>, form: &str, what: &str) -> Result<&'a T> {
    option.as_ref().ok_or_else(|| Error::new(Span::call_site(), format!("add `{form}`: {what}")))
}
