//! `scope.jwt`: claims of a verified bearer token name a request's caller.

use std::sync::Arc;

use anyhow::Context;
use http::header;
use http::request::Parts;
use jsonwebtoken::errors::ErrorKind;
use jsonwebtoken::{Header, Validation, decode, decode_header};
use onceward::policy::Jwt;
use onceward_http::{Caller, Code, Problem};
use serde_json::{Map, Value};

use super::jwks::{Key, KeyCache};
use crate::upstream::Upstream;

/// How far the issuer's clock may be ahead.
const CLOCK_SKEW_SECONDS: u64 = 30;

pub(super) struct Verifier {
    claims: Vec<String>,
    validation: Validation,
    pub(super) keys: KeyCache,
}

enum Rejection {
    /// No known key has signed it, so the issuer may have a new one.
    NoKey,
    Invalid(String),
}

impl Verifier {
    pub(super) fn new(settings: &Jwt) -> anyhow::Result<Self> {
        let mut validation = Validation::default();
        validation.set_issuer(&[&settings.issuer]);
        validation.set_required_spec_claims(&["exp", "iss"]);
        if !settings.audience.is_empty() {
            validation.set_audience(&settings.audience);
            validation.required_spec_claims.insert("aud".into());
        }
        validation.validate_nbf = true;
        // The second setting cancels the leeway for `exp`, so that an expired token gets no replay.
        (validation.leeway, validation.reject_tokens_expiring_in_less_than) =
            (CLOCK_SKEW_SECONDS, CLOCK_SKEW_SECONDS);
        let keys = KeyCache::new(Upstream::new(&settings.jwks_url).context("jwks_url")?);
        Ok(Self { claims: settings.claim.clone(), validation, keys })
    }

    pub(super) fn ask(self: Arc<Self>, request: &Parts) -> impl Future<Output = Caller> + use<> {
        let token = bearer_token(request).map(String::from);
        async move {
            let cause = match self.verify(token.as_deref()).await {
                Ok(Ok(caller)) => return Caller::Named(caller.into()),
                Ok(Err(Rejection::NoKey)) => "no key of the issuer's has signed the bearer token".into(),
                Ok(Err(Rejection::Invalid(cause))) => cause,
                Err(_) => return super::auth::unavailable(),
            };
            let detail = format!("{cause}, and nothing ran; retry with the same key and a valid token");
            Caller::Unknown(Problem::new(Code::TokenInvalid, detail))
        }
    }

    /// The outer error means that the issuer's keys could not be fetched.
    async fn verify(&self, token: Option<&str>) -> anyhow::Result<Result<String, Rejection>> {
        let Some((token, header)) = token.and_then(|token| Some((token, decode_header(token).ok()?))) else {
            return Ok(Err(Rejection::Invalid(
                "the request needs one Authorization header with a signed JWT".into(),
            )));
        };
        let known = self.keys.current().await?;
        Ok(match self.caller(token, &header, &known) {
            Err(Rejection::NoKey) => self.caller(token, &header, &self.keys.newer_than(&known).await?),
            outcome => outcome,
        })
    }

    fn caller(&self, token: &str, header: &Header, keys: &[Key]) -> Result<String, Rejection> {
        let mut validation = self.validation.clone();
        validation.algorithms = vec![header.alg];
        for key in keys.iter().filter(|key| key.may_have_signed(header)) {
            let cause = match decode::<Map<String, Value>>(token, &key.decoding, &validation)
                .map_err(|error| error.into_kind())
            {
                Ok(token) => return self.name_in(&token.claims),
                Err(ErrorKind::InvalidSignature) => continue,
                Err(ErrorKind::ExpiredSignature) => "has expired".into(),
                Err(ErrorKind::ImmatureSignature) => "is not valid yet".into(),
                Err(ErrorKind::InvalidIssuer) => "is from another issuer".into(),
                Err(ErrorKind::InvalidAudience) => "is for another audience".into(),
                Err(ErrorKind::MissingRequiredClaim(claim)) => format!("lacks the claim {claim}"),
                Err(_) => "is malformed".into(),
            };
            return Err(Rejection::Invalid(format!("the bearer token {cause}")));
        }
        Err(Rejection::NoKey)
    }

    /// Names the caller by one claim's text, or by a JSON list of several. It is part of a record's id, so this is a storage format.
    fn name_in(&self, claims: &Map<String, Value>) -> Result<String, Rejection> {
        let text = |name: &String| match claims.get(name) {
            Some(Value::String(text)) if !text.trim().is_empty() => Ok(text.clone()),
            // A number that is no 64-bit integer has been rounded, and may be another caller's too.
            Some(Value::Number(number)) if !number.is_f64() => Ok(number.to_string()),
            _ => Err(Rejection::Invalid(format!("the bearer token's claim {name} is no text or integer"))),
        };
        let texts = self.claims.iter().map(text).collect::<Result<Vec<_>, _>>()?;
        Ok(<[_; 1]>::try_from(texts).map_or_else(|several| Value::from(several).to_string(), |[only]| only))
    }
}

/// With two lines, the application might read another token than the one that was verified.
fn bearer_token(request: &Parts) -> Option<&str> {
    let mut lines = request.headers.get_all(header::AUTHORIZATION).iter();
    let first = lines.next().filter(|first| lines.all(|line| line == *first))?;
    let (scheme, token) = first.to_str().ok()?.trim().split_once(' ')?;
    ["bearer", "dpop"].iter().any(|known| scheme.eq_ignore_ascii_case(known)).then_some(token.trim())
}
