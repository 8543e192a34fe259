//! Only a deliberate statement frees a key: catch-all errors, marks, and the errors of steps and nested calls.

use std::io;

use anyhow::Context;
use onceward::admin::KeyState;
use onceward::policy::OnError;
use onceward::{Attempt, BoxError, Doubt, Error, Failure, Operation, Policy, Refusal, Released, ResultExt};

use crate::support::*;

fn refused() -> io::Result<u32> {
    Err(io::ErrorKind::ConnectionRefused.into())
}

fn releases() -> Policy {
    Policy::new().on_error(OnError::Release)
}

/// What `work`, which fails, does to a new key. It is given a second operation for nested calls.
async fn state_after<E: Failure>(
    policy: Policy,
    work: impl AsyncFnOnce(Attempt, &Operation) -> Result<u32, E>,
) -> Option<KeyState> {
    let rig = Rig::new();
    let inner = rig.engine.operation("inner", Policy::new()).unwrap();
    let answer = rig.pay_with(policy).call("k").run(|attempt| work(attempt, &inner)).await;
    let state = rig.state("k").await;
    match answer {
        Err(Error::MayHaveRun(Doubt::Reported(_))) => assert_eq!(state, Some(KeyState::Unknown)),
        Err(Error::Failed(_)) => assert_ne!(state, Some(KeyState::Unknown)),
        _ => panic!("the caller did not get the operation's error"),
    }
    state
}

const HELD: Option<KeyState> = Some(KeyState::Unknown);

#[tokio::test(start_paused = true)]
async fn on_error_decides_for_each_catch_all() {
    for (policy, state) in [(Policy::new(), HELD), (releases(), None)] {
        let states = [
            state_after(policy.clone(), async |_, _| refused()).await,
            state_after(policy.clone(), async |_, _| refused().context("the bank")).await,
            state_after(policy.clone(), async |_, _| Ok::<_, BoxError>(refused()?)).await,
            state_after(policy.clone(), async |_, _| Err(String::from("down"))).await,
            state_after(policy.clone(), async |_, _| Err("down")).await,
            state_after(policy.clone(), async |_, _| Err(())).await,
        ];
        assert_eq!(states, [state; 6]);
    }
}

#[tokio::test(start_paused = true)]
async fn a_declared_verdict_stands_whatever_on_error_says() {
    for policy in [Policy::new(), releases()] {
        assert_eq!(state_after(policy.clone(), async |_, _| Err(Bank::Unreachable)).await, None);
        assert_eq!(state_after(policy.clone(), async |_, _| refused().map_err(Released)).await, None);
        assert_eq!(state_after(policy, async |_, _| Err(Bank::TimedOut)).await, HELD);
    }
}

#[tokio::test(start_paused = true)]
async fn the_retry_of_an_undeclared_error_names_both_remedies() {
    let pay = Rig::new().pay();
    pay.call("k").run(async |_| refused()).await.unwrap_err();
    let error = retry(&pay, "k").await.unwrap_err();
    let Error::MayHaveRun(doubt @ Doubt::Undeclared { status: None }) = error.map(|_| "") else {
        panic!("the retry was not told why");
    };
    assert!(
        ["undeclared", ".harmless()", "on_error = \"release\""]
            .iter()
            .all(|part| doubt.to_string().contains(part))
    );
}

#[tokio::test(start_paused = true)]
async fn the_mark_survives_boxing_anyhow_and_context() {
    let in_anyhow = || refused().harmless().context("connecting").context("charging");
    let states = [
        state_after(Policy::new(), async |_, _| refused().harmless()).await,
        state_after(Policy::new(), async |_, _| Ok::<_, BoxError>(refused().harmless()?)).await,
        state_after(Policy::new(), async |_, _| Ok::<_, io::Error>(refused().harmless()?)).await,
        state_after(Policy::new(), async |_, _| in_anyhow()).await,
        state_after(Policy::new(), async |_, _| Ok::<_, BoxError>(in_anyhow()?)).await,
        state_after(Policy::new(), async |_, _| in_anyhow().map_err(io::Error::other).context("again")).await,
        state_after(Policy::new(), async |_, _| Ok::<_, BoxError>(Err("bad input").harmless()?)).await,
        state_after(Policy::new(), async |_, _| tokio::spawn(async { refused().harmless() }).await.unwrap())
            .await,
    ];
    assert_eq!(states, [None; 8]);
    let error = io::Error::from(refused().harmless().unwrap_err());
    assert_eq!(
        (error.kind(), error.to_string()),
        (io::ErrorKind::ConnectionRefused, "connection refused".into())
    );
}

#[tokio::test(start_paused = true)]
async fn the_mark_covers_only_its_own_question_mark() {
    let work = async |_, _: &Operation| {
        "100".parse::<u32>().harmless()?;
        Ok::<_, BoxError>(refused()?)
    };
    assert_eq!(state_after(Policy::new(), work).await, HELD);
}

async fn nested(inner: &Operation, outcome: Result<u32, Bank>) -> Result<u32, Error<String>> {
    ends(inner, "inner", outcome).await.map_err(|error| error.map(|error| format!("{error:?}")))
}

#[tokio::test(start_paused = true)]
async fn an_unknown_nested_call_wins_over_release_and_over_a_mark() {
    let unknown = Err(Bank::TimedOut);
    let elsewhere = |inner: Operation| tokio::spawn(async move { nested(&inner, unknown).await });
    let states = [
        state_after(releases(), async |_, inner| nested(inner, unknown).await).await,
        state_after(releases(), async |_, inner| {
            nested(inner, unknown).await.map_err(|error| error.to_string())
        })
        .await,
        state_after(releases(), async |_, inner| nested(inner, unknown).await.harmless()).await,
        state_after(releases(), async |_, inner| elsewhere(inner.clone()).await?.context("inner")).await,
        state_after(releases(), async |_, inner| Ok::<_, BoxError>(elsewhere(inner.clone()).await??)).await,
    ];
    assert_eq!(states, [HELD; 5]);
}

#[tokio::test(start_paused = true)]
async fn an_unknown_step_wins_over_release() {
    let work = async |attempt: Attempt, _: &Operation| {
        attempt.step("charge", async |_| Err::<u32, _>(Bank::TimedOut)).await.map_err(|_| "it failed")
    };
    assert_eq!(state_after(releases(), work).await, HELD);
}

#[tokio::test(start_paused = true)]
async fn a_nested_release_or_refusal_that_is_passed_on_is_undeclared() {
    let marked = async |inner: &Operation| {
        inner.call("inner").run(async |_| Ok::<_, BoxError>(refused().harmless()?)).await
    };
    for (policy, state) in [(Policy::new(), HELD), (releases(), None)] {
        let states = [
            state_after(policy.clone(), async |_, inner| ends(inner, "inner", Err(Bank::Unreachable)).await)
                .await,
            state_after(policy.clone(), async |_, inner| ends(inner, "", Ok(1)).await).await,
            state_after(policy.clone(), async |_, inner| marked(inner).await.context("inner")).await,
            state_after(policy.clone(), async |_, inner| match marked(inner).await {
                Err(Error::Failed(its_own_error)) => Err(its_own_error),
                other => panic!("{other:?}"),
            })
            .await,
            state_after(policy.clone(), async |attempt, inner| {
                attempt.step("optional", async |_| Err::<u32, _>(Bank::Unreachable)).await.unwrap_err();
                ends(inner, "inner", Err(Bank::Unreachable)).await
            })
            .await,
            state_after(policy.clone(), async |attempt, inner| {
                attempt.step("charge", |_| ends(inner, "inner", Err(Bank::Unreachable))).await
            })
            .await,
        ];
        assert_eq!(states, [state; 6]);
    }
    assert_eq!(state_after(Policy::new(), async |_, inner| marked(inner).await.harmless()).await, None);
}

#[tokio::test(start_paused = true)]
async fn a_resumable_operation_is_released_by_a_nested_release() {
    let rig = Rig::new();
    let inner = rig.engine.operation("inner", Policy::new()).unwrap();
    let answer = rig.pay().resumable().call("k").run(|_| ends(&inner, "inner", Err(Bank::Unreachable))).await;
    assert_is!(answer.map_err(Error::flatten), Err(Error::Failed(Bank::Unreachable)));
    assert_eq!(rig.state("k").await, None);
}

#[tokio::test(start_paused = true)]
async fn a_steps_verdict_stands_also_when_it_is_boxed() {
    let step = async |attempt: Attempt| attempt.step("charge", async |_| refused().harmless()).await;
    assert_eq!(state_after(Policy::new(), async |attempt, _| step(attempt).await).await, None);
    assert_eq!(
        state_after(Policy::new(), async |attempt, _| step(attempt).await.context("step")).await,
        None
    );
    let swallows_it = async |attempt, _: &Operation| {
        step(attempt).await.unwrap_err();
        refused()
    };
    assert_eq!(state_after(Policy::new(), swallows_it).await, HELD);
}

#[tokio::test(start_paused = true)]
async fn an_undeclared_error_holds_its_step() {
    let rig = Rig::new();
    let pay = rig.pay().resumable();
    let work = async |attempt: Attempt| attempt.step("charge", async |_| refused()).await;
    assert_is!(
        pay.call("k").run(work).await.map_err(Error::flatten),
        Err(Error::MayHaveRun(Doubt::Reported(_)))
    );
    assert_is!(retry(&pay, "k").await, Err(Error::MayHaveRun(Doubt::Undeclared { .. })));
    assert_eq!(rig.info("k").await.open_steps, ["charge"]);
    assert_eq!(state_after(releases(), async |attempt, _| work(attempt).await).await, None);
}

#[test]
fn flattening_keeps_each_doubt_and_never_says_that_nothing_ran() {
    let reported = |inner| Error::MayHaveRun(Doubt::Reported(inner));
    for outer in [Error::Failed, reported] {
        let refused = outer(Error::<Bank>::NotRun(Refusal::InProgress)).flatten();
        assert_is!(refused, Error::MayHaveRun(Doubt::Interrupted(Refusal::InProgress)));
        assert_is!(outer(Error::MayHaveRun(Doubt::NotStored)).flatten(), Error::MayHaveRun(Doubt::NotStored));
    }
    assert_is!(reported(Error::Failed(Bank::Unreachable)).flatten(), Error::MayHaveRun(Doubt::Reported(_)));
    assert_is!(Error::Failed(Error::Failed(Bank::Unreachable)).flatten(), Error::Failed(_));
    assert_is!(Error::<Error<Bank>>::NotRun(Refusal::InProgress).flatten(), Error::NotRun(_));
}
