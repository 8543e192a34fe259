//! Settings in three layers.

use std::time::Duration;

use onceward::policy::{BodyStrategy, Code, KeySource, OnConflict, OnUnknown, Settings};
use onceward::store::MemoryStore;
use onceward::{Engine, Policies, Policy, Verdict};
use proptest::option::of;
use proptest::prelude::*;

use crate::support::*;

fn layered(defaults: Policy, profile: Policy, site: Policy) -> Result<Settings, String> {
    let policies = Policies::new().defaults(defaults).profile("p", profile);
    policies.resolve("site", &site.profile("p")).map_err(|error| error.to_string())
}

#[test]
fn the_built_in_defaults_are_the_documented_ones() {
    let settings = Policies::new().resolve("site", &Policy::new()).unwrap();
    assert_eq!((settings.ttl, settings.lease, settings.timeout), (DAY, LEASE, SECOND * 300));
    assert_eq!((settings.on_conflict, settings.on_unknown), (OnConflict::Reject, OnUnknown::Hold));
    assert_eq!(
        (settings.wait.delay, settings.wait.multiplier, settings.wait.max_duration),
        (MS * 10, 1.5, LEASE)
    );
    assert_eq!((settings.request_limit, settings.response_limit), (32 << 20, 8 << 20));
    assert_eq!(
        settings.key_source,
        KeySource::Header(vec!["Idempotency-Key".into(), "X-Idempotency-Key".into()])
    );
    assert!(settings.enabled && settings.use_cache && settings.store_body && settings.fingerprint.enabled);
    assert_eq!(settings.fingerprint.body, BodyStrategy::Canonical);
}

#[test]
fn each_contradiction_names_its_layer_and_setting() {
    let new = Policy::new;
    for (bad, setting) in [
        (new().key_header("K").key_field("k"), "key.header and key.field"),
        (new().fingerprint_include(["a"]).fingerprint_exclude(["b"]), "include and fingerprint.exclude"),
        (new().fingerprint_body(BodyStrategy::Raw).fingerprint_exclude(["b"]), "canonical"),
        (new().fingerprint_include([""; 0]), "fingerprint.include is empty"),
        (new().fingerprint_exclude(["a..b"]), "dotted path"),
        (new().key_field(""), "dotted path"),
        (new().key_header("Idempotency Key"), "header or cookie name"),
        (new().scope_header(""), "header or cookie name"),
        (new().ttl(Duration::ZERO), "ttl"),
        (new().lease(MS), "lease"),
        (new().timeout(Duration::ZERO), "timeout"),
        (new().recover_timeout(Duration::ZERO), "recover_timeout"),
        (new().wait_delay(Duration::ZERO), "wait.delay"),
        (new().wait_multiplier(0.5), "wait.multiplier"),
        (new().wait_multiplier(f64::NAN), "wait.multiplier"),
        (new().limits_request(usize::MAX), "limits.request"),
        (new().limits_response(usize::MAX), "limits.response"),
        (new().keep([500]).unknown([500]), "both keep and unknown"),
        (new().keep(["6xx"]), "keep"),
        (new().status(Code::InProgress, 200), "statuses.in_progress"),
    ] {
        for (place, result) in [
            ("defaults: ", layered(bad.clone(), new(), new())),
            ("profile \"p\": ", layered(new(), bad.clone(), new())),
            ("site: ", layered(new(), new(), bad.clone())),
        ] {
            let error = result.unwrap_err();
            assert!(error.starts_with(place) && error.contains(setting), "{error}");
        }
    }
}

#[test]
fn a_contradiction_between_layers_names_both() {
    let (paths, raw) =
        (Policy::new().fingerprint_exclude(["a"]), Policy::new().fingerprint_body(BodyStrategy::Raw));
    let error = layered(paths.clone(), Policy::new(), raw.clone()).unwrap_err();
    assert!(error.starts_with("site: ") && error.contains("from defaults"), "{error}");
    layered(paths, Policy::new(), raw.fingerprint_exclude([""; 0])).unwrap();
}

#[test]
fn mistakes_fail_at_start_up() {
    let builder = || Engine::builder(MemoryStore::new());
    let with = |profile| builder().policies(Policies::new().profile("payments", profile)).build();
    for (error, cause) in [
        (with(Policy::new().lease(MS)).unwrap_err(), "profile \"payments\": lease"),
        (with(Policy::new().profile("other")).unwrap_err(), "only a route or a call site"),
        (
            with(Policy::new()).unwrap().operation("pay", Policy::new().profile("x")).unwrap_err(),
            "[\"payments\"]",
        ),
        (builder().namespace(" ").build().unwrap_err(), "namespace"),
        (builder().max_in_flight(0).build().unwrap_err(), "max_in_flight"),
    ] {
        assert!(error.to_string().contains(cause), "{error}");
    }
}

#[test]
fn statuses_keep_release_or_leave_unknown() {
    let of = |policy: Policy, wanted: Verdict| {
        let table = layered(Policy::new(), Policy::new(), policy).unwrap().status_table;
        Vec::from_iter((200..600).filter(|status| table.verdict(*status, false) == wanted))
    };
    let usual = (200..400).filter(|status| ![307, 308].contains(status)).chain([402]);
    assert_eq!(of(Policy::new(), Verdict::Keep), Vec::from_iter(usual));
    assert_eq!(of(Policy::new(), Verdict::Unknown), [408, 502, 504]);
    let undeclared = (500..600).filter(|status| ![501, 502, 504].contains(status));
    assert_eq!(of(Policy::new(), Verdict::Undeclared), Vec::from_iter(undeclared));
    let classes = Policy::new().keep(["2xx", "3xx", "4XX", "5xx"]);
    assert_eq!(of(classes, Verdict::Release), [307, 308, 401, 403, 425, 429]);
    assert_eq!(of(Policy::new().keep([429, 502]), Verdict::Keep), [429, 502]);
}

#[derive(Clone, Debug)]
struct Layer {
    ttl: Option<u32>,
    delay: Option<u32>,
    attempts: Option<u32>,
    /// Whether it is a header, and its name.
    key: Option<(bool, String)>,
    /// Whether it includes, and the path.
    paths: Option<(bool, String)>,
    in_progress: Option<u16>,
    mismatch: Option<u16>,
}

impl Layer {
    fn policy(&self) -> Policy {
        fn set<T: Clone>(policy: Policy, value: &Option<T>, setter: impl Fn(Policy, T) -> Policy) -> Policy {
            value.iter().cloned().fold(policy, setter)
        }
        let policy = set(Policy::new(), &self.ttl, |policy, ttl| policy.ttl(MS * ttl));
        let policy = set(policy, &self.delay, |policy, delay| policy.wait_delay(MS * delay));
        let policy = set(policy, &self.attempts, Policy::wait_max_attempts);
        let policy = set(policy, &self.in_progress, |policy, status| policy.status(Code::InProgress, status));
        let policy =
            set(policy, &self.mismatch, |policy, status| policy.status(Code::RequestMismatch, status));
        let policy =
            set(
                policy,
                &self.key,
                |policy, (is_header, name)| {
                    if is_header { policy.key_header(name) } else { policy.key_field(name) }
                },
            );
        set(policy, &self.paths, |policy, (includes, path)| {
            if includes { policy.fingerprint_include([path]) } else { policy.fingerprint_exclude([path]) }
        })
    }
}

fn layer() -> impl Strategy<Value = Layer> {
    let (number, choice, status) = (|| of(1..9999u32), || of((any::<bool>(), "[a-c]")), || of(400..600u16));
    (number(), number(), number(), choice(), choice(), status(), status()).prop_map(
        |(ttl, delay, attempts, key, paths, in_progress, mismatch)| Layer {
            ttl,
            delay,
            attempts,
            key,
            paths,
            in_progress,
            mismatch,
        },
    )
}

proptest! {
    #![proptest_config(ProptestConfig { failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn each_setting_comes_from_the_highest_layer_that_has_it(layers in [layer(), layer(), layer()]) {
        let [site, profile, defaults] = layers.each_ref().map(Layer::policy);
        let (policies, site) = (Policies::new().defaults(defaults).profile("p", profile), site.profile("p"));
        let settings = policies.resolve("site", &site).unwrap();
        macro_rules! highest {
            ($field:ident) => { layers.iter().find_map(|layer| layer.$field.clone()) };
        }
        prop_assert_eq!(settings.ttl, highest!(ttl).map_or(DAY, |ttl| MS * ttl));
        prop_assert_eq!(settings.wait.delay, MS * highest!(delay).unwrap_or(10));
        prop_assert_eq!(settings.wait.max_attempts, highest!(attempts));
        prop_assert_eq!(settings.statuses.get(&Code::InProgress).copied(), highest!(in_progress));
        prop_assert_eq!(settings.statuses.get(&Code::RequestMismatch).copied(), highest!(mismatch));
        let built_in = (true, vec!["Idempotency-Key".into(), "X-Idempotency-Key".into()]);
        let (is_header, names) = highest!(key).map_or(built_in, |(is_header, name)| (is_header, vec![name]));
        prop_assert_eq!(settings.key_source, if is_header { KeySource::Header(names) } else { KeySource::Field(names) });
        let (includes, path) = highest!(paths).unwrap_or_default();
        for field in ["a", "b", "c"] {
            prop_assert_eq!(settings.fingerprint.selection.counts_field(field.as_bytes()), (field == path) == includes);
        }
        let origins = policies.explain("site", &site).unwrap();
        let rank = layers.iter().position(|layer| layer.ttl.is_some()).unwrap_or(3);
        let origin = origins.iter().find(|origin| origin.setting == "ttl").unwrap();
        prop_assert_eq!(&origin.layer, ["site", "profile \"p\"", "defaults", "built in"][rank]);
    }
}

#[test]
fn a_function_or_an_inbox_refuses_a_setting_that_only_routes_have() {
    let profile = Policies::new()
        .defaults(Policy::new().key_required(true))
        .profile("shared", Policy::new().keep([200]));
    let engine =
        onceward::Engine::builder(onceward::store::MemoryStore::new()).policies(profile).build().unwrap();
    for (name, policy) in [
        ("scope", Policy::new().scope_header("X-User")),
        ("keep", Policy::new().keep([200])),
        ("timeout", Policy::new().timeout(MS)),
        ("key.field", Policy::new().key_field("id")),
    ] {
        let errors = [
            engine.operation("pay", policy.clone()).unwrap_err(),
            engine.inbox("billing", policy).unwrap_err(),
        ];
        assert!(
            errors.iter().all(|error| error.to_string().contains(&format!("{name} applies only to HTTP")))
        );
    }
    engine.operation("pay", Policy::new().profile("shared")).unwrap();
}

#[test]
fn the_products_own_operation_names_are_reserved() {
    let engine = onceward::Engine::new(onceward::store::MemoryStore::new());
    for name in ["http", "inbox", "step"] {
        assert!(engine.operation(name, Policy::new()).unwrap_err().to_string().contains("reserved"));
        assert_eq!(
            engine.policies().resolve("route", &Policy::new().operation(name)).is_ok(),
            name == "http"
        );
    }
}
