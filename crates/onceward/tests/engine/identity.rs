//! Which calls share a record, and how a duplicate is judged.

use std::collections::HashSet;

use onceward::policy::KeyFormat;
use onceward::raw::{Ending, Request, Start};
use onceward::{Error, Fingerprint, Operation, Policy, Refusal};
use serde_json::json;

use crate::support::*;

#[tokio::test(start_paused = true)]
async fn each_part_of_an_identity_keeps_records_and_downstream_keys_apart() {
    let identities = [
        ("n", "o", "a:b", "c"),
        ("n", "o", "a", "b:c"),
        ("n", "o", "ab", "c"),
        ("n", "o", "a", "bc"),
        ("n", "oa", "b", "c"),
        ("no", "a", "b", "c"),
        ("n", "o", "a", "c"),
        ("n", "o", "a", "C"),
        ("n", "o", "a", "c "),
        ("n", "o", "a", "c\0"),
        ("n", "p", "a", "c"),
        ("m", "o", "a", "c"),
    ];
    let (rig, mut downstream_keys) = (Rig::new(), HashSet::new());
    for (namespace, name, scope, key) in identities {
        let peer = rig.peer_with(|engine| engine.namespace(namespace));
        let operation = peer.engine.operation(name, Policy::new()).unwrap();
        let call = operation.call(key).scope(scope);
        downstream_keys
            .insert(call.run(async |attempt| Ok::<_, ()>(attempt.downstream_key())).await.unwrap());
    }
    assert_eq!(downstream_keys.len(), identities.len());
}

#[tokio::test(start_paused = true)]
async fn a_bad_key_scope_or_fingerprint_is_refused_before_the_store() {
    let rig = Rig::new();
    let (pay, uuids) = (rig.pay(), rig.pay_with(Policy::new().key_format(KeyFormat::Uuid)));
    for (operation, key) in [(&pay, ""), (&pay, &"k".repeat(1025)), (&uuids, "order-7")] {
        assert_is!(retry(operation, key).await, Err(Error::NotRun(Refusal::InvalidKey(_))));
    }
    let no_json = std::collections::BTreeMap::from([((1, 2), 3)]);
    let too_long = Fingerprint::custom([0; 4097]);
    for call in
        [pay.call("k").scope(""), pay.call("k").fingerprint(too_long), pay.call("k").arguments(&no_json)]
    {
        assert_is!(call.run(async |_| Ok::<_, ()>(1)).await, Err(Error::NotRun(Refusal::Invalid(_))));
    }
    assert_eq!(rig.faults.count(), 0);
    ends(&pay, &"k".repeat(1024), Ok(1)).await.unwrap();
    ends(&uuids, "8E03978E-40d5-43e8-bc93-6894a57f9324", Ok(1)).await.unwrap();
}

#[tokio::test(start_paused = true)]
async fn a_duplicate_is_judged_by_caller_then_fingerprint_then_state() {
    let (same, other) = (Fingerprint::of_bytes("same"), Fingerprint::of_bytes("other"));
    let request = |caller: &'static Caller, fingerprint| Request {
        binding: caller.0,
        compare: caller,
        ..Request::new("k", fingerprint)
    };
    for ending in [None, Some(Ending::Unknown(None)), Some(Ending::Keep(json("1")))] {
        let pay = Rig::new().pay_with(reruns());
        let Ok(Start::Run(lease)) = pay.begin(&request(&Caller(b"alice"), &same)).await else {
            panic!("not claimed")
        };
        if let Some(ending) = ending {
            lease.end(ending).await;
        }
        let refusal = async |request| pay.begin(&request).await.err();
        for stranger in
            [request(&Caller(b"bob"), &other), request(&Caller(b"bob"), &same), Request::new("k", &same)]
        {
            assert_is!(refusal(stranger).await, Some(Error::NotRun(Refusal::CallerMismatch)));
        }
        assert_is!(
            refusal(request(&Caller(b"alice"), &other)).await,
            Some(Error::NotRun(Refusal::RequestMismatch))
        );
    }
}

async fn with_arguments(operation: &Operation, amount: u32, trace: u32) -> Answer {
    let arguments = json!({ "amount": amount, "meta": { "trace": trace } });
    operation.call("k").arguments(&arguments).run(async |_| Ok(trace)).await
}

#[tokio::test(start_paused = true)]
async fn arguments_count_as_the_policy_says() {
    let pay = Rig::new().pay_with(Policy::new().fingerprint_exclude(["meta.trace"]));
    with_arguments(&pay, 100, 1).await.unwrap();
    assert_is!(with_arguments(&pay, 100, 2).await, Ok(1));
    assert_is!(with_arguments(&pay, 101, 1).await, Err(Error::NotRun(Refusal::RequestMismatch)));

    let pay = Rig::new().pay_with(Policy::new().fingerprint_enabled(false));
    with_arguments(&pay, 100, 1).await.unwrap();
    assert_is!(with_arguments(&pay, 101, 2).await, Ok(1));
}

#[tokio::test(start_paused = true)]
async fn a_custom_comparison_sees_the_stored_fingerprint_first() {
    let pay = Rig::new().pay();
    let call = |amount: u8| {
        let call = pay.call("k").fingerprint(Fingerprint::custom([amount]));
        call.compare(|stored, new| new.as_custom() <= stored.as_custom())
            .run(async move |_| Ok::<_, ()>(amount))
    };
    assert_is!((call(5).await, call(4).await), (Ok(5), Ok(5)));
    assert_is!(call(6).await, Err(Error::NotRun(Refusal::RequestMismatch)));
}
