//! A damaged record causes no panic and no second run.

use onceward::store::Bytes;
use onceward::{Attempt, Doubt, Error};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::Index;

use crate::support::*;

#[derive(Clone, Debug)]
enum Damage {
    Replace(Vec<u8>),
    Append(Vec<u8>),
    Overwrite(Index, u8),
    Truncate(Index),
}

impl Damage {
    fn apply(&self, stored: &mut Bytes) {
        let mut bytes = stored.to_vec();
        match self {
            Self::Replace(other) => bytes.clone_from(other),
            Self::Append(more) => bytes.extend(more),
            Self::Overwrite(at, byte) => *at.get_mut(&mut bytes) = *byte,
            Self::Truncate(at) => bytes.truncate(1 + at.index(bytes.len())),
        }
        *stored = bytes.into();
    }
}

fn damage() -> impl Strategy<Value = Damage> {
    // Small numbers are tags and lengths, and get further than others.
    let byte = || prop_oneof![0..6u8, Just(0x81), Just(0xff), any::<u8>()];
    prop_oneof![
        vec(byte(), 1..60).prop_map(Damage::Replace),
        vec(byte(), 1..20).prop_map(Damage::Append),
        (any::<Index>(), byte()).prop_map(|(at, byte)| Damage::Overwrite(at, byte)),
        any::<Index>().prop_map(Damage::Truncate),
    ]
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 600, failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn no_damage_repeats_an_effect(damage in damage(), in_head: bool, is_done: bool, is_encrypted: bool) {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build();
        runtime.unwrap().block_on(async {
            let keyring = format!("a:{}", "1".repeat(64)).parse().unwrap();
            let rig = Rig::with(|engine| if is_encrypted { engine.encryption(keyring) } else { engine });
            let mut effects = 0;
            for is_retry in [false, true] {
                let work = async |attempt: Attempt| {
                    let effect = async |_| {
                        effects += 1;
                        Ok::<u32, Bank>(1)
                    };
                    attempt.step("charge", effect).await?;
                    if is_done { Ok(2) } else { Err(Error::Failed(Bank::TimedOut)) }
                };
                let _ = rig.pay().call("k").run(work).await;
                if !is_retry {
                    rig.tamper("k", |head, result| damage.apply(result.as_mut().filter(|_| !in_head).unwrap_or(head))).await;
                }
            }
            assert_eq!(effects, 1);
            for info in rig.engine.admin().list(&Default::default(), None, 10).await.unwrap().keys {
                serde_json::to_string(&info).unwrap();
            }
        });
    }
}

#[tokio::test(start_paused = true)]
async fn no_result_of_one_byte_lets_a_done_key_run_again() {
    let rig = Rig::new();
    ends(&rig.pay(), "k", Ok(1)).await.unwrap();
    for byte in 0..=u8::MAX {
        rig.tamper("k", |_, result| *result = Some(vec![byte].into())).await;
        assert_is!(retry(&rig.pay_with(reruns()), "k").await, Err(Error::MayHaveRun(_)));
    }
}

#[tokio::test(start_paused = true)]
async fn a_record_of_a_later_format_is_an_error_even_under_rerun_and_can_be_listed() {
    let rig = Rig::new();
    make_unknown(&rig.pay(), "k").await;
    rig.tamper("k", |head, _| *head = [&[99], &head[1..]].concat().into()).await;
    let answer = retry(&rig.pay_with(reruns()), "k").await;
    assert_is!(answer, Err(Error::MayHaveRun(Doubt::Unreadable(why))) if why.contains("later version"));
    assert!(rig.info("k").await.unreadable.is_some());
}
