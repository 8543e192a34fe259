//! The storage format. The expected values were computed apart from this crate, from the formats' descriptions.
//! Changing one of them makes stored records unreadable.

use onceward::raw::{Claim, Compare, Ended, Ending, First, Request, Start, Stored};
use onceward::{Attempt, Error, Fingerprint, Policy, Refusal};

use crate::support::*;

const HEAD_1: &str = "010180e896d68d37000300667010a993e5021c30f42fc3edaadf0bd1113603706179076f726465722d37\
                      09504f5354202f706179";
const JOURNAL_1: &str = "0006636861726765010100010663686172676502013700046d61696c01010002046d61696c";
const HEAD: &str = "020180e896d68d3700030066700003706179076f726465722d3709504f5354202f706179026869";

struct Bound;

impl Compare for Bound {
    fn check(&self, first: First<'_>, retry: &Fingerprint) -> Result<(), Error> {
        let is_bound = first.binding() == b"hi" || first.had_credentials(b"Bearer x");
        if is_bound && first.fingerprint() == *retry { Ok(()) } else { Err(Refusal::CallerMismatch.into()) }
    }
}

fn shop() -> Rig {
    Rig::with(|engine| engine.namespace("shop"))
}

async fn begin(rig: &Rig) -> Start<onceward::raw::Lease> {
    let fingerprint = Fingerprint::custom("fp");
    let request = Request::new("order-7", &fingerprint);
    let request =
        Request { scope: Some(b"alice"), binding: b"hi", compare: &Bound, route: "POST /pay", ..request };
    rig.pay_with(Policy::new()).begin(&request).await.unwrap()
}

async fn write(rig: &Rig, ending: Ending, work: impl AsyncFnOnce(&Attempt)) -> [String; 3] {
    let Start::Run(lease) = begin(rig).await else { panic!("not claimed") };
    work(lease.attempt()).await;
    assert_eq!(lease.end(ending).await, Ended::Settled);
    let (id, record) = rig.record("order-7").await;
    [id.to_string(), hex::encode(record.head), hex::encode(record.result.unwrap())]
}

#[tokio::test(start_paused = true)]
async fn ids_heads_and_envelopes_are_pinned() {
    let id = "d7413796b005ff1fb467cfeaa2b4a5080cbb8282b1e7ad60b639277f67238fb5";
    let kinds = [Stored::Value, Stored::Failure, Stored::Omitted];
    for (kind, envelope) in kinds.into_iter().zip(["0137", "0237", "0337"]) {
        assert_eq!(write(&shop(), Ending::Keep(kind("7".into())), async |_| ()).await, [id, HEAD, envelope]);
    }
}

#[tokio::test(start_paused = true)]
async fn journals_and_downstream_keys_are_pinned() {
    let steps = async |attempt: &Attempt| {
        assert_eq!(attempt.downstream_key(), "9866ee06-83ac-4eed-a389-2fd04b839945");
        let charge = async |step: onceward::Step| {
            assert_eq!(step.downstream_key(), "5c856b67-69d2-4afb-a5c8-9a784c3ea8a6");
            Ok::<_, ()>(7)
        };
        attempt.step("charge", charge).await.unwrap();
        attempt.step("mail", async |_| Err::<u32, _>(Bank::Unreachable)).await.unwrap_err();
    };
    let [_, head, result] = write(&shop(), Ending::Release, steps).await;
    let journal = "0006636861726765010100010663686172676502013700046d61696c01010003046d61696c01030001";
    assert_eq!((head, &*result), (format!("{HEAD}{journal}"), "04"));
}

#[tokio::test(start_paused = true)]
async fn a_head_in_format_1_resumes_and_stays_bound_to_its_credentials() {
    let rig = shop();
    write(&rig, Ending::Keep(json("0")), async |_| ()).await;
    let stored = hex::decode([HEAD_1, JOURNAL_1].concat()).unwrap().into();
    rig.tamper("order-7", |head, result| (*head, *result) = (stored, Some(vec![4].into()))).await;
    let steps = async |attempt: &Attempt| {
        let steps = [
            attempt.step("charge", async |_| Ok::<_, ()>(8)).await,
            attempt.step("mail", async |_| Ok(9)).await,
        ];
        assert_eq!((attempt.number(), steps.map(Result::unwrap)), (2, [7, 9]));
    };
    write(&rig, Ending::Keep(json("1")), steps).await;
    assert!(matches!(begin(&rig).await, Start::Replay(stored) if stored == json("1")));
}

#[tokio::test(start_paused = true)]
async fn the_encrypted_envelope_is_pinned() {
    let envelope =
        "81036f6c64000102030405060708090a0b0c0d0e0f1011121314151617ac207bfb007752afcdf8b791bf23bc7949";
    let keyring = format!("old:{}", "1".repeat(64)).parse().unwrap();
    let rig = Rig::with(|engine| engine.namespace("shop").encryption(keyring));
    write(&rig, Ending::Keep(json("0")), async |_| ()).await;
    rig.tamper("order-7", |_, result| *result = Some(hex::decode(envelope).unwrap().into())).await;
    assert!(matches!(begin(&rig).await, Start::Replay(stored) if stored == json("7")));
}

#[test]
fn fingerprint_recipes_are_pinned() {
    let mut normalized = onceward::fingerprint::Hasher::new();
    normalized.normalized(b" {\r\n\t\"a\": \"x y\" } ");
    let of_json = crate::fingerprints::of_json;
    let fingerprints = [
        Fingerprint::none(),
        Fingerprint::custom("fp"),
        Fingerprint::of_bytes("hello"),
        normalized.finish(),
        of_json(r#"{"c": 9007199254740993, "b": "\u00e9", "a": [100.0, -1.50, -0, true, false, null]}"#),
        of_json(&format!(r#"{{"z": "{}", "a": 1}}"#, "x".repeat(2000))),
        of_json(&format!(r#"{{"z": "{0}", "a": "{0}"}}"#, "x".repeat(512))),
        of_json(&format!("[1e6, 10000000, 1e-7, -0.00000001, {0}, {0}7]", "7".repeat(32))),
    ];
    let expected = [
        "",
        "006670",
        "018001d7eb3851a25757c723cea7bce4841cae0b105f50ea54a0b4114c39dee920",
        "01fbb281622528c6d0daeb085b25ae6b837d392219d59f9f685ea33896fee21508",
        "0184b27ea288fe08d0db7d5de86b90c891c6a70282145c20f73d5f7bcc57be4eac",
        "01ab74a8eb9fde1bc2718b4a32f89763574f26be7858b1fc1a2d833bd27d872de2",
        "016a71c2b05422e29d3f3525da4a82d4e1bfab57659063859f6409d1affa3d86b3",
        "0176d6c5d0d972942a7f29c60baa14497fc43d14df329915139714f66775526009",
    ];
    assert_eq!(fingerprints.map(|fingerprint| hex::encode(fingerprint.as_bytes())), expected);
}
