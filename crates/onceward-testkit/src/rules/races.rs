//! Concurrent calls on the same records.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use onceward::store::Action::{self, Claim, Release, TakeOver, Update};
use onceward::store::{Op, Record, RecordId, Reply, Store, Version, Write};
use tokio::sync::Barrier;

use super::probe::{Probe, assert_stored, done, ended, running, with_head};

const RACERS: usize = 8;
/// How many records are raced for in each round. Stores often treat a lone operation and a batch differently.
const ROUNDS: [usize; 16] = [1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 2, 3, 8, 8, 16, 16];

/// Of concurrent claims one is applied, and the others are shown its record.
pub async fn one_of_many_claims_wins(store: Arc<dyn Store>) {
    let probe = Probe::new(store).await;
    for width in ROUNDS {
        race_claims(&probe, &probe.ids(width), RACERS).await;
    }
}

/// The same holds on an expired record, which no loser is shown.
pub async fn one_of_many_claims_wins_an_expired_record(store: Arc<dyn Store>) {
    let probe = Probe::new(store).await;
    let mut ids = probe.make_expired(ROUNDS.iter().sum(), &done(&running())).await;
    for width in ROUNDS {
        race_claims(&probe, &ids.split_off(ids.len() - width), RACERS).await;
    }
}

/// Of concurrent takeovers from the same version one is applied.
pub async fn one_of_many_takeovers_wins(store: Arc<dyn Store>) {
    contest(store, |_, seen| (0..RACERS).map(|_| TakeOver(seen, running())).collect()).await;
}

/// Either the late result or the takeover is applied, never both.
pub async fn a_takeover_and_a_completion_exclude_each_other(store: Arc<dyn Store>) {
    contest(store, |holder, seen| vec![TakeOver(seen, running()), Update(done(holder))]).await;
}

/// Either the late renewal or the takeover is applied, never both.
pub async fn a_takeover_and_a_renewal_exclude_each_other(store: Arc<dyn Store>) {
    contest(store, |holder, seen| vec![TakeOver(seen, running()), Update(holder.clone())]).await;
}

/// A release deletes neither a successor's record nor a result that arrives at the same moment.
pub async fn a_release_excludes_a_takeover_and_a_completion(store: Arc<dyn Store>) {
    contest(store, |holder, seen| {
        vec![Release(holder.owner), TakeOver(seen, running()), Update(done(holder))]
    })
    .await;
}

/// A claim that meets a release either wins or is shown a record. It never takes a vanished record for its own.
pub async fn claims_that_race_a_release_have_one_winner_at_most(store: Arc<dyn Store>) {
    let (probe, holder) = (Probe::new(store).await, running());
    for width in ROUNDS {
        let ids = probe.make_all(width, &holder).await;
        let mut actions: Vec<_> = (0..RACERS / 2).map(|_| Claim(running())).collect();
        actions.push(Release(holder.owner));
        for mut outcome in race(&probe, &ids, |_| actions.clone()).await {
            assert_eq!(outcome.attempts.pop().map(|(_, reply)| reply), Some(Reply::Applied), "the release");
            let winner = outcome.winner().and_then(Action::write);
            assert_eq!(outcome.record.as_ref().map(|record| record.owner), winner.map(|write| write.owner));
            for reply in outcome.losers() {
                let is_known =
                    |owner| owner == holder.owner || winner.is_some_and(|write| write.owner == owner);
                assert!(
                    matches!(reply, Reply::Found(record) if is_known(record.owner)),
                    "a loser got {reply:?}"
                );
            }
        }
    }
}

/// Concurrent updates by the owner are all applied, and the longest head stays.
pub async fn the_longest_of_concurrent_heads_stays(store: Arc<dyn Store>) {
    let (probe, holder) = (Probe::new(store).await, running());
    let grown = |by| with_head(&holder, &vec![b'h'; holder.head.len() + by]);
    for width in ROUNDS {
        let ids = probe.make_all(width, &holder).await;
        for outcome in race(&probe, &ids, |_| (1..=RACERS).map(|by| Update(grown(by))).collect()).await {
            assert_eq!(outcome.losers().next(), None);
            assert_stored(&outcome.record.expect("an updated record is absent"), &grown(RACERS));
        }
    }
}

/// Large batches on the same records in opposite orders all succeed: a deadlock is the store's to avoid or retry.
pub async fn batches_in_opposite_orders_do_not_deadlock(store: Arc<dyn Store>) {
    let (probe, holder) = (Probe::new(store).await, running());
    for _ in 0..4 {
        race_claims(&probe, &probe.ids(100), 4).await;
        let ids = probe.make_all(100, &holder).await;
        for outcome in race(&probe, &ids, |_| vec![Update(done(&holder)); 4]).await {
            outcome.assert_one_winner();
        }
    }
}

/// What became of one record in a race.
struct Outcome {
    attempts: Vec<(Action, Reply)>,
    record: Option<Record>,
}

impl Outcome {
    fn winner(&self) -> Option<&Action> {
        let winners: Vec<_> = self.attempts.iter().filter(|(_, reply)| *reply == Reply::Applied).collect();
        assert!(winners.len() <= 1, "{} racers won: {winners:?}", winners.len());
        winners.first().map(|(action, _)| action)
    }

    fn losers(&self) -> impl Iterator<Item = &Reply> {
        self.attempts.iter().map(|(_, reply)| reply).filter(|reply| **reply != Reply::Applied)
    }

    /// One action was applied and left its mark. Losing claims saw its record, and other losers were refused.
    fn assert_one_winner(&self) {
        let winner = self.winner().unwrap_or_else(|| panic!("no racer won: {:?}", self.attempts));
        match (winner.write(), &self.record) {
            (Some(write), Some(record)) => assert_stored(record, write),
            (None, None) => {}
            (_, record) => panic!("{winner:?} won, and left {record:?}"),
        }
        for reply in self.losers() {
            match (winner, reply) {
                (Claim(write), Reply::Found(shown)) => assert_stored(shown, write),
                (TakeOver(..) | Update(_) | Release(_), Reply::Refused) => {}
                _ => panic!("{winner:?} won, and a loser got {reply:?}"),
            }
        }
    }
}

async fn race_claims(probe: &Probe, ids: &[RecordId], racers: usize) {
    let claims: Vec<_> = (0..racers).map(|_| Claim(running())).collect();
    race(probe, ids, |_| claims.clone()).await.iter().for_each(Outcome::assert_one_winner);
}

/// Races actions on lapsed records, given the holder's write and the version. Exactly one must be applied.
async fn contest(store: Arc<dyn Store>, actions: impl Fn(&Write, Version) -> Vec<Action>) {
    let (probe, holder) = (Probe::new(store).await, running());
    for width in ROUNDS {
        let ids = probe.make_all(width, &ended(&holder)).await;
        let records = probe.read_all(&ids).await;
        let seen = |index: usize| records[index].as_ref().expect("a claimed record is absent").version();
        race(&probe, &ids, |index| actions(&holder, seen(index)))
            .await
            .iter()
            .for_each(Outcome::assert_one_winner);
    }
}

/// `actions` gives each racer's action for the id at an index. All racers send their batches at once, every second
/// one in reverse order.
async fn race(probe: &Probe, ids: &[RecordId], actions: impl Fn(usize) -> Vec<Action>) -> Vec<Outcome> {
    let actions: Vec<_> = (0..ids.len()).map(actions).collect();
    let racers = actions[0].len();
    let start = Arc::new(Barrier::new(racers));
    let mut tasks = tokio::task::JoinSet::new();
    // Rotated, so that no racer is always the one that the barrier lets go first.
    for racer in (0..racers).cycle().skip(probe.races.fetch_add(1, Ordering::Relaxed)).take(racers) {
        let mut ops: Vec<_> =
            ids.iter().zip(&actions).map(|(&id, all)| Op { id, action: all[racer].clone() }).collect();
        let (probe, start) = (probe.clone(), start.clone());
        tasks.spawn(async move {
            turn(racer, &mut ops);
            start.wait().await;
            let mut replies = probe.apply(&ops).await;
            turn(racer, &mut replies);
            (racer, replies)
        });
    }
    let mut replies = tasks.join_all().await;
    replies.sort_by_key(|(racer, _)| *racer);
    let outcome = |(index, (actions, record)): (usize, (Vec<Action>, _))| {
        let replies = replies.iter().map(|(_, replies)| replies[index].clone());
        Outcome { attempts: actions.into_iter().zip(replies).collect(), record }
    };
    actions.into_iter().zip(probe.read_all(ids).await).enumerate().map(outcome).collect()
}

fn turn<T>(racer: usize, items: &mut [T]) {
    if racer % 2 == 1 {
        items.reverse();
    }
}
