//! Encryption of results.

use std::sync::Arc;

use onceward::{Attempt, Doubt, Error, Keyring};

use crate::cache::{Flaw, Flawed};
use crate::support::*;

/// Each id is followed by the digit that its key repeats.
fn keys(entries: &[(&str, &str)]) -> Keyring {
    let entries = entries.iter().map(|(id, digit)| format!("{id}:{}", digit.repeat(64)));
    Vec::from_iter(entries).join(",").parse().unwrap()
}

#[tokio::test(start_paused = true)]
async fn no_result_is_in_the_clear_in_the_store_or_the_cache() {
    for is_encrypted in [false, true] {
        let cache = Arc::new(Flawed::new(Flaw::KeepsTheLastCopy));
        let rig = Rig::with(|engine| {
            let engine = engine.namespace("shop").cache(cache.clone());
            if is_encrypted { engine.encryption(keys(&[("a", "1")])) } else { engine }
        });
        let steps =
            async |attempt: Attempt| attempt.step("s", async |_| Ok::<_, ()>("MARKER".to_owned())).await;
        for _ in 0..2 {
            assert_eq!(rig.pay().call("k").run(steps).await.unwrap(), "MARKER");
        }
        let (_, record) = rig.record("k").await;
        for bytes in [record.head, record.result.unwrap(), cache.1.lock().clone().unwrap()] {
            assert_eq!(contains(&bytes, "MARKER"), !is_encrypted);
        }
    }
}

#[tokio::test(start_paused = true)]
async fn records_from_before_a_rotation_still_replay() {
    let plain = Rig::new();
    let with = |entries| plain.peer_with(|engine| engine.encryption(keys(entries))).pay();
    let rotated = with(&[("new", "2"), ("old", "1")]);
    ends(&plain.pay(), "plain", Ok(0)).await.unwrap();
    ends(&with(&[("old", "1")]), "old", Ok(1)).await.unwrap();
    ends(&rotated, "new", Ok(2)).await.unwrap();
    assert_is!((retry(&rotated, "plain").await, retry(&rotated, "old").await), (Ok(0), Ok(1)));
    assert_is!(retry(&with(&[("new", "2")]), "new").await, Ok(2));
}

#[tokio::test(start_paused = true)]
async fn a_wrong_or_missing_key_is_an_error_and_never_a_second_run() {
    let rig = Rig::with(|engine| engine.encryption(keys(&[("a", "1")])));
    ends(&rig.pay(), "k", Ok(1)).await.unwrap();
    let with = |entries| rig.peer_with(|engine| engine.encryption(keys(entries)));
    for (peer, cause) in
        [(with(&[("a", "2")]), "wrong"), (with(&[("b", "1")]), "not set"), (rig.peer(), "no enc")]
    {
        let answer = retry(&peer.pay_with(reruns()), "k").await;
        assert_is!(answer, Err(Error::MayHaveRun(Doubt::Unreadable(why))) if why.contains(cause));
    }
}

#[tokio::test(start_paused = true)]
async fn a_ciphertext_that_is_moved_or_relabelled_does_not_open() {
    let rig = Rig::with(|engine| engine.encryption(keys(&[("a", "1")])));
    for key in ["mine", "theirs"] {
        ends(&rig.pay(), key, Ok(1)).await.unwrap();
    }
    let theirs = rig.record("theirs").await.1.result.unwrap();
    rig.tamper("mine", |_, result| *result = Some(theirs.clone())).await;
    rig.tamper("theirs", |_, result| *result = Some([&[0x83], &theirs[1..]].concat().into())).await;
    for key in ["mine", "theirs"] {
        assert_is!(retry(&rig.pay(), key).await, Err(Error::MayHaveRun(Doubt::Unreadable(_))));
    }
}

#[test]
fn keys_are_read_as_people_save_them_and_never_shown() {
    let (key, file) = ("aB".repeat(32), tempfile::NamedTempFile::new().unwrap());
    std::fs::write(&file, format!("\u{feff}# keys\r\nnew:{key} # since May\r\n\r\nold:{key}\r\n")).unwrap();
    assert_eq!(format!("{:?}", Keyring::from_file(&file).unwrap()), r#"["new", "old"]"#);
    for (text, cause) in [
        (String::new(), "none"),
        (key.clone(), "no id"),
        (format!("a:{key}0"), "64 hex digits"),
        (format!("a:{key},a:{key}"), "entry 2 needs an id of its own"),
    ] {
        let error = text.parse::<Keyring>().unwrap_err().to_string();
        assert!(error.contains(cause) && !error.contains("aBaB"), "{error}");
    }
    assert!(
        Keyring::from_env("ONCEWARD_TEST_UNSET").unwrap_err().to_string().contains("ONCEWARD_TEST_UNSET")
    );
}
