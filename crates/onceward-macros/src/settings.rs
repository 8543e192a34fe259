//! Parses the options that are policy settings, and checks them as far as that is possible without an engine.

use std::time::Duration;

use proc_macro2::TokenStream;
use quote::{format_ident, quote};
use syn::meta::ParseNestedMeta;
use syn::parse::{Parse, ParseStream};
use syn::{Error, Ident, Lit, LitBool, LitInt, LitStr, Result, Token};

#[derive(Clone, Copy)]
enum Kind {
    Name,
    Bool,
    Count,
    Factor,
    Paths,
    /// A duration, with its minimum in milliseconds.
    Duration(u64),
    /// An enum of `onceward::policy`, and its variants.
    Choice(&'static str, [&'static str; 2]),
}

const SETTINGS: [(&str, Kind); 16] = [
    ("profile", Kind::Name),
    ("ttl", Kind::Duration(1)),
    ("lease", Kind::Duration(50)),
    ("on_conflict", Kind::Choice("OnConflict", ["Reject", "Wait"])),
    ("on_error", Kind::Choice("OnError", ["Hold", "Release"])),
    ("on_unknown", Kind::Choice("OnUnknown", ["Hold", "Rerun"])),
    ("use_cache", Kind::Bool),
    ("store_body", Kind::Bool),
    ("key_format", Kind::Choice("KeyFormat", ["Any", "Uuid"])),
    ("recover_timeout", Kind::Duration(1)),
    ("wait_delay", Kind::Duration(1)),
    ("wait_multiplier", Kind::Factor),
    ("wait_max_duration", Kind::Duration(0)),
    ("wait_max_attempts", Kind::Count),
    ("fingerprint_include", Kind::Paths),
    ("fingerprint_exclude", Kind::Paths),
];

pub(crate) fn names() -> String {
    SETTINGS.map(|(name, _)| name).join(", ")
}

/// The call of the `Policy` method that sets it, if there is such a setting.
pub(crate) fn parse(setting: &Ident, option: &ParseNestedMeta<'_>) -> Result<Option<TokenStream>> {
    let Some((_, kind)) = SETTINGS.iter().find(|(name, _)| setting == name) else { return Ok(None) };
    let input = option.value()?;
    let value = match *kind {
        Kind::Name => name(input).map(|name| quote!(#name)),
        Kind::Bool => input.parse::<LitBool>().map(|flag| quote!(#flag)),
        Kind::Count => input.parse::<LitInt>()?.base10_parse::<u32>().map(|count| quote!(#count)),
        Kind::Factor => factor(&input.parse()?),
        Kind::Paths => paths(input),
        Kind::Duration(min) => time(&text(input, "\"30s\"")?, Duration::from_millis(min)),
        Kind::Choice(kind, variants) => choice(input, kind, variants),
    }?;
    Ok(Some(quote!(.#setting(#value))))
}

pub(crate) fn name(input: ParseStream<'_>) -> Result<LitStr> {
    let name = text(input, "\"payments\"")?;
    if name.value().trim().is_empty() { Err(Error::new(name.span(), "the name is empty")) } else { Ok(name) }
}

fn text(input: ParseStream<'_>, example: &str) -> Result<LitStr> {
    input.parse().map_err(|error| Error::new(error.span(), format!("write it in quotes, as in {example}")))
}

fn factor(literal: &Lit) -> Result<TokenStream> {
    let factor = match literal {
        Lit::Float(number) => number.base10_parse()?,
        Lit::Int(number) => number.base10_parse()?,
        _ => f64::NAN,
    };
    if factor.is_finite() && factor >= 1.0 {
        Ok(quote!(#factor))
    } else {
        Err(Error::new(literal.span(), "it must be a number, 1 or more"))
    }
}

fn paths(input: ParseStream<'_>) -> Result<TokenStream> {
    let list;
    syn::bracketed!(list in input);
    let paths = list.parse_terminated(<LitStr as Parse>::parse, Token![,])?;
    match paths.iter().find(|path| path.value().split('.').any(str::is_empty)) {
        Some(path) => Err(Error::new(path.span(), "this is not a dotted path; write it as \"meta.traceId\"")),
        None => Ok(quote!(&[#paths] as &[&str])),
    }
}

/// Reads it as `onceward::policy::Span` does, which can't be called from here since that crate depends on this one.
fn time(literal: &LitStr, min: Duration) -> Result<TokenStream> {
    let text = literal.value().trim().to_ascii_lowercase();
    if matches!(&*text, "forever" | "for ever") {
        return Ok(quote!(::onceward::policy::Span::FOREVER));
    }
    let parsed = (text.parse::<jiff::Span>())
        .and_then(|span| span.to_duration(jiff::SpanRelativeTo::days_are_24_hours()))
        .and_then(Duration::try_from);
    let problem = match parsed {
        Ok(duration) if duration >= min => {
            let (seconds, nanoseconds) = (duration.as_secs(), duration.subsec_nanos());
            return Ok(quote!(::core::time::Duration::new(#seconds, #nanoseconds)));
        }
        Ok(_) => format!("it must be at least {min:?}"),
        Err(_) => {
            "this is not a length of time; use a unit from ms to weeks, as in \"30s\" or \"7 days\"".into()
        }
    };
    Err(Error::new(literal.span(), problem))
}

fn choice(input: ParseStream<'_>, kind: &str, variants: [&str; 2]) -> Result<TokenStream> {
    let [one, other] = variants.map(|variant| format!("{:?}", variant.to_ascii_lowercase()));
    let chosen = text(input, &other)?;
    let variant = variants.iter().find(|variant| variant.to_ascii_lowercase() == chosen.value());
    let variant = variant.ok_or_else(|| Error::new(chosen.span(), format!("it must be {one} or {other}")))?;
    let (kind, variant) = (format_ident!("{kind}"), format_ident!("{variant}"));
    Ok(quote!(::onceward::policy::#kind::#variant))
}
