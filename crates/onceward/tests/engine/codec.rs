//! With the default codec, a replay equals the first result or is an error.

use std::collections::BTreeMap;
use std::fmt::Debug;
use std::net::Ipv4Addr;

use onceward::admin::KeyState;
use onceward::{Attempt, Codec, Doubt, Error, Json, SerdeFailure, Verdict};
use proptest::collection::{btree_map, vec};
use proptest::prelude::*;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::support::*;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct Unit;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct Newtype<T>(T);

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct Pair<T>(u8, T);

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct Named<T> {
    field: T,
}

/// One variant for each shape of serde's data model.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
enum Tree {
    Empty,
    Scalars(bool, i128, u64, char, String, #[serde(with = "serde_bytes")] Vec<u8>),
    Single(f32),
    Double(Option<f64>),
    MaybeUnit(Option<()>),
    MaybeNewtype(Option<Newtype<Unit>>),
    Maybe(Option<Option<Box<Tree>>>),
    Seq(Vec<Tree>),
    Map(BTreeMap<i8, Tree>),
    Tuple((Box<Tree>,)),
    TupleStruct(Pair<Box<Tree>>),
    Struct(Named<Newtype<Box<Tree>>>),
    TupleVariant(u8, Box<Tree>),
    StructVariant { field: Box<Tree> },
}

fn trees() -> impl Strategy<Value = Tree> {
    let leaves = prop_oneof![
        Just(Tree::Empty),
        any::<(bool, i128, u64, char, String, Vec<u8>)>()
            .prop_map(|(a, b, c, d, e, f)| Tree::Scalars(a, b, c, d, e, f)),
        prop::num::f32::ANY.prop_map(Tree::Single),
        prop::option::of(prop::num::f64::ANY).prop_map(Tree::Double),
        any::<Option<()>>().prop_map(Tree::MaybeUnit),
        prop::option::of(Just(Newtype(Unit))).prop_map(Tree::MaybeNewtype),
    ];
    leaves.prop_recursive(5, 32, 3, |tree| {
        let boxed = || tree.clone().prop_map(Box::new);
        prop_oneof![
            prop::option::of(prop::option::of(boxed())).prop_map(Tree::Maybe),
            vec(tree.clone(), 0..4).prop_map(Tree::Seq),
            btree_map(any::<i8>(), tree.clone(), 0..4).prop_map(Tree::Map),
            boxed().prop_map(|tree| Tree::Tuple((tree,))),
            boxed().prop_map(|tree| Tree::TupleStruct(Pair(0, tree))),
            boxed().prop_map(|tree| Tree::Struct(Named { field: Newtype(tree) })),
            boxed().prop_map(|tree| Tree::TupleVariant(0, tree)),
            boxed().prop_map(|field| Tree::StructVariant { field }),
        ]
    })
}

/// What the codec must give: serde_json's own bytes if they read back as the value, and else nothing.
fn expected<T: Serialize + DeserializeOwned + PartialEq>(value: &T) -> Option<Vec<u8>> {
    serde_json::to_vec(value).ok().filter(|bytes| Json.decode::<T>(bytes).is_ok_and(|read| read == *value))
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(2000))]

    #[test]
    fn a_value_keeps_its_bytes_if_it_round_trips_and_is_refused_if_not(tree in trees()) {
        prop_assert_eq!(Json.encode(&tree).ok(), expected(&tree));
    }
}

#[track_caller]
fn assert_refused(value: impl Serialize, cause: &str) {
    let error = Json.encode(&("secret", value)).unwrap_err().to_string();
    assert!(error.contains(cause) && error.contains("another codec") && !error.contains("secret"), "{error}");
}

#[track_caller]
fn assert_kept<T: Serialize + DeserializeOwned + PartialEq + Debug>(value: T) {
    assert_eq!(Some(Json.encode(&value).unwrap()), expected(&value), "{value:?}");
}

#[test]
fn some_of_what_is_written_as_null_is_refused() {
    assert_refused(Some(()), "`Some`");
    assert_refused(Some(None::<u8>), "`Some`");
    assert_refused(Some(Some(None::<u8>)), "`Some`");
    assert_refused(Some(Newtype(Newtype(Unit))), "`Some`");
    assert_refused(Some(Value::Null), "`Some`");
}

#[test]
fn a_float_that_is_not_finite_is_refused() {
    for float in [f64::NAN, f64::INFINITY, f64::NEG_INFINITY] {
        assert_refused(float, "not finite");
        assert_refused(Some(float as f32), "not finite");
    }
}

#[test]
fn map_keys_that_would_not_come_back_are_refused() {
    #[derive(PartialEq, Eq, PartialOrd, Ord, Serialize)]
    #[serde(untagged)]
    enum Key {
        Number(u8),
        Text(&'static str),
    }
    #[derive(Serialize)]
    struct Extended {
        secret: u8,
        #[serde(flatten)]
        more: BTreeMap<&'static str, u8>,
    }
    assert_refused(
        BTreeMap::from([(Key::Number(1), 1), (Key::Number(2), 2), (Key::Text("1"), 3)]),
        "same text",
    );
    assert_refused(Extended { secret: 1, more: BTreeMap::from([("secret", 2)]) }, "same text");
    assert_refused(json!({ "$serde_json::private::RawValue": "1" }), "reserves");
    assert_refused(BTreeMap::from([((1, 2), 3)]), "key must be a string");
}

#[test]
fn what_only_looks_like_a_loss_is_kept() {
    assert_kept((None::<()>, Value::Null, Unit, Some(Some(0)), -0.0));
    assert_kept((Some("null".to_owned()), Some([()]), Some(Named { field: None::<u8> })));
    assert_kept(BTreeMap::from([(Some("null".to_owned()), Ipv4Addr::LOCALHOST)]));
    assert_kept(json!({ "": 0, ",": 1, "a": { "a": null }, "b": { "a": {} } }));
}

#[tokio::test(start_paused = true)]
async fn a_result_that_json_would_change_reaches_its_caller_and_is_not_replayed() {
    let rig = Rig::new();
    let pay = rig.pay();
    let call = |value: Option<f64>| pay.call("k").run(move |_| async move { Ok::<_, Bank>(value) });
    assert_eq!(call(Some(f64::INFINITY)).await.unwrap(), Some(f64::INFINITY));
    assert_is!(call(None).await, Err(Error::MayHaveRun(Doubt::NotStored)));
    assert_eq!(rig.state("k").await, Some(KeyState::Done));
}

#[tokio::test(start_paused = true)]
async fn a_kept_error_that_json_would_change_is_not_replayed() {
    #[derive(Debug, Serialize, Deserialize)]
    struct Declined(Option<Option<u8>>);
    impl SerdeFailure for Declined {
        fn verdict(&self) -> Verdict {
            Verdict::Keep
        }
    }
    let pay = Rig::new().pay();
    let call = || pay.call("k").run(|_| async { Err::<(), _>(Declined(Some(None))) });
    assert_is!(call().await, Err(Error::Failed(Declined(Some(None)))));
    assert_is!(call().await, Err(Error::MayHaveRun(Doubt::NotStored)));
}

#[tokio::test(start_paused = true)]
async fn a_step_that_json_would_change_is_neither_replayed_nor_run_again() {
    let pay = Rig::new().pay().resumable();
    let first = pay.call("k").run(async |attempt: Attempt| {
        assert_eq!(attempt.step("charge", async |_| Ok(Some(()))).await?, Some(()));
        attempt.step("receipt", async |_| Err::<(), _>(Bank::Unreachable)).await
    });
    assert_is!(first.await, Err(Error::Failed(Error::Failed(Bank::Unreachable))));
    let second = pay
        .call("k")
        .run(async |attempt: Attempt| attempt.step("charge", async |_| Ok::<Option<()>, Bank>(None)).await);
    assert_is!(second.await.map_err(Error::flatten), Err(Error::MayHaveRun(Doubt::NotStored)));
}
