//! Fetches and caches an issuer's public keys.
//!
//! They are refreshed periodically, and also when a token names an unknown key, since the issuer may have rotated them.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, ensure};
use bytes::Bytes;
use http::{HeaderMap, HeaderValue, Method, header};
use jsonwebtoken::jwk::AlgorithmParameters::{EllipticCurve, OctetKeyPair, RSA};
use jsonwebtoken::jwk::{EllipticCurve as Curve, Jwk, PublicKeyUse};
use jsonwebtoken::{Algorithm, AlgorithmFamily, DecodingKey, Header};
use parking_lot::Mutex;
use serde::Deserialize;
use tokio::time::{Instant, timeout};

use super::client::call;
use crate::upstream::Upstream;

/// A key that the issuer has withdrawn is trusted this much longer.
const REFRESH_AFTER: Duration = Duration::from_secs(300);
/// While the issuer can't be reached, its last keys serve for this long.
const MAX_AGE: Duration = Duration::from_secs(3600);
/// Tokens with unknown keys, and an issuer that is down, cause at most one fetch in this time.
const COOLDOWN: Duration = Duration::from_secs(1);
const TIMEOUT: Duration = Duration::from_secs(4);
const MAX_RESPONSE_SIZE: usize = 1 << 20;
const MAX_KEYS: usize = 100;

pub(super) struct Key {
    id: Option<String>,
    algorithms: Vec<Algorithm>,
    pub(super) decoding: DecodingKey,
}

impl Key {
    /// Returns `None` for a key that is not for signatures, and for a symmetric key, which anyone could read in a JWKS.
    fn from_jwk(jwk: &Jwk) -> Option<Self> {
        let mut algorithms = match &jwk.algorithm {
            RSA(_) => AlgorithmFamily::Rsa.algorithms().to_vec(),
            EllipticCurve(key) if key.curve == Curve::P256 => vec![Algorithm::ES256],
            EllipticCurve(key) if key.curve == Curve::P384 => vec![Algorithm::ES384],
            OctetKeyPair(key) if key.curve == Curve::Ed25519 => vec![Algorithm::EdDSA],
            _ => return None,
        };
        algorithms.retain(|algorithm| jwk.common.key_algorithm.is_none_or(|own| own == (*algorithm).into()));
        let signs = matches!(jwk.common.public_key_use, None | Some(PublicKeyUse::Signature));
        let decoding = DecodingKey::from_jwk(jwk).ok().filter(|_| signs && !algorithms.is_empty())?;
        Some(Self { id: jwk.common.key_id.clone(), algorithms, decoding })
    }

    /// The token's header can only choose among the algorithms that the key allows.
    pub(super) fn may_have_signed(&self, token: &Header) -> bool {
        self.algorithms.contains(&token.alg)
            && (self.id.is_none() || token.kid.is_none() || self.id == token.kid)
    }
}

type Keys = Arc<[Key]>;

pub(super) struct KeyCache {
    issuer: Arc<Upstream>,
    /// With the time when they were fetched.
    keys: Mutex<Option<(Keys, Instant)>>,
    /// Locked during a fetch. If the last fetch failed or was caused by an unknown key, this has its end time and error.
    cooldown: tokio::sync::Mutex<Option<(Instant, Option<String>)>>,
}

impl KeyCache {
    pub(super) fn new(issuer: Arc<Upstream>) -> Self {
        Self { issuer, keys: Mutex::default(), cooldown: tokio::sync::Mutex::default() }
    }

    pub(super) async fn current(&self) -> anyhow::Result<Keys> {
        let cached = self.keys.lock().clone();
        match cached {
            Some((keys, fetched)) if fetched.elapsed() < REFRESH_AFTER => Ok(keys),
            // One request refreshes them, and the others do not wait for it.
            Some((keys, fetched)) if fetched.elapsed() < MAX_AGE => match self.cooldown.try_lock().is_ok() {
                true => Ok(self.refresh(Some(&keys), false).await.unwrap_or(keys)),
                false => Ok(keys),
            },
            expired => self.refresh(expired.as_ref().map(|(keys, _)| keys), false).await,
        }
    }

    /// Fetches the keys again, for a token that was signed by none of `known`.
    pub(super) async fn newer_than(&self, known: &Keys) -> anyhow::Result<Keys> {
        self.refresh(Some(known), true).await
    }

    async fn refresh(&self, seen: Option<&Keys>, is_for_token: bool) -> anyhow::Result<Keys> {
        let mut cooldown = self.cooldown.lock().await;
        let cached = self.keys.lock().clone().map(|(keys, _)| keys);
        match (cached, cooldown.as_ref().filter(|(since, _)| since.elapsed() < COOLDOWN)) {
            // Another request has fetched them meanwhile.
            (Some(keys), _) if seen.is_none_or(|seen| !Arc::ptr_eq(seen, &keys)) => return Ok(keys),
            (_, Some((_, Some(error)))) => anyhow::bail!("{error}"),
            (Some(keys), Some(_)) => return Ok(keys),
            _ => {}
        }
        let fetched = timeout(TIMEOUT, self.fetch()).await.context("no answer in time").flatten();
        let error = fetched.as_ref().err().map(|error| format!("{error:#}"));
        match &fetched {
            Ok(keys) => *self.keys.lock() = Some((keys.clone(), Instant::now())),
            Err(error) => tracing::warn!("scope.jwt has no keys from its jwks_url: {error:#}"),
        }
        *cooldown = (is_for_token || error.is_some()).then(|| (Instant::now(), error));
        fetched
    }

    async fn fetch(&self) -> anyhow::Result<Keys> {
        /// One key that can't be read must not hide the others.
        #[derive(Deserialize)]
        struct Set {
            keys: Vec<serde_json::Value>,
        }
        let headers = [(header::ACCEPT, "application/json"), (header::USER_AGENT, "onceward")];
        let headers =
            HeaderMap::from_iter(headers.map(|(name, value)| (name, HeaderValue::from_static(value))));
        let answer =
            call(Some(self.issuer.clone()), Method::GET, headers, Bytes::new(), MAX_RESPONSE_SIZE).await?;
        ensure!(answer.status().is_success(), "it answered {}", answer.status());
        let set: Set = serde_json::from_slice(answer.body()).context("its answer is no JSON Web Key Set")?;
        let usable = set.keys.into_iter().filter_map(|key| Key::from_jwk(&serde_json::from_value(key).ok()?));
        let keys = Keys::from_iter(usable.take(MAX_KEYS));
        ensure!(!keys.is_empty(), "it has no RSA, P-256, P-384 or Ed25519 key for signatures");
        Ok(keys)
    }
}
