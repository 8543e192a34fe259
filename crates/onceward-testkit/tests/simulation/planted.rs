//! Stores with one bug each, which the simulation must catch.

use onceward::store::{
    Action, BoxFuture, Bytes, Durability, FOREVER, MemoryStore, Op, Page, Record, Reply, Scan, Store,
    StoreError, Write,
};
use onceward_testkit::simulation::run_on;

/// Given an operation and the record that it meets, changes the operation.
type Bug = fn(&mut Op, Option<Record>);

struct Buggy(MemoryStore, Bug);

impl Buggy {
    fn apply_one(&self, mut op: Op) -> Reply {
        let stored = match self.0.apply_now(&Op { id: op.id, action: Action::Read }) {
            Some(Reply::Found(record)) => Some(record),
            _ => None,
        };
        self.1(&mut op, stored);
        self.0.apply_now(&op).unwrap()
    }
}

impl Store for Buggy {
    fn apply<'a>(&'a self, ops: &'a [Op]) -> BoxFuture<'a, Result<Vec<Reply>, StoreError>> {
        Box::pin(async move { Ok(ops.iter().map(|op| self.apply_one(op.clone())).collect()) })
    }

    fn scan<'a>(&'a self, scan: &'a Scan) -> BoxFuture<'a, Result<Page, StoreError>> {
        self.0.scan(scan)
    }

    fn sweep(&self, limit: usize) -> BoxFuture<'_, Result<usize, StoreError>> {
        self.0.sweep(limit)
    }

    fn durability(&self) -> BoxFuture<'_, Result<Durability, StoreError>> {
        self.0.durability()
    }

    fn location(&self) -> String {
        self.0.location()
    }
}

/// The bug must break this very rule under some seed, and that seed must repeat the failure.
fn is_caught(rule: &str, bug: Bug) {
    let run = |seed| run_on(seed, |clock| Buggy(MemoryStore::new().with_clock(clock), bug)).err();
    let caught = (0..3000).filter_map(run).find(|violation| violation.rule == rule);
    let caught = caught.unwrap_or_else(|| panic!("no seed broke the rule: {rule}"));
    println!("seed {} broke the rule: {rule}", caught.seed);
    assert_eq!(run(caught.seed), Some(caught));
}

const EFFECT_ONCE: &str = "an effect with a recover hook happens once";

#[test]
fn a_claim_that_replaces_a_lapsed_record_is_caught() {
    is_caught("a key runs again only after a release or its expiry", |op, stored| {
        if let (Action::Claim(write), Some(record)) = (&op.action, stored.filter(Record::lapsed)) {
            op.action = Action::TakeOver(record.version(), write.clone());
        }
    });
}

#[test]
fn a_release_that_ignores_the_owner_is_caught() {
    is_caught("a superseded holder changes nothing", |op, stored| {
        if let (Action::Release(owner), Some(record)) = (&mut op.action, stored) {
            *owner = record.owner;
        }
    });
}

#[test]
fn a_takeover_that_ignores_the_version_is_caught() {
    is_caught(EFFECT_ONCE, |op, stored| {
        if let (Action::TakeOver(version, _), Some(record)) = (&mut op.action, stored) {
            *version = record.version();
        }
    });
}

#[test]
fn a_completion_that_drops_its_result_is_caught() {
    is_caught("a key is unknown only for a reason", |op, _| {
        if let Action::Update(write) = &mut op.action {
            write.result = None;
        }
    });
}

#[test]
fn an_update_that_drops_the_steps_is_caught() {
    is_caught(EFFECT_ONCE, |op, _| {
        if let Action::Update(write) = &mut op.action {
            write.head = Bytes::new();
        }
    });
}

#[test]
fn an_id_that_is_cut_short_is_caught() {
    is_caught("no caller gets another's result", |op, _| op.id.0[14..].fill(0));
}

#[test]
fn a_result_that_never_expires_is_caught() {
    is_caught("a replay is of a result that the store took and still keeps", |op, _| {
        if let Action::Update(Write { keep, .. }) = &mut op.action {
            *keep = FOREVER;
        }
    });
}

#[test]
fn a_lease_that_never_lapses_is_caught() {
    is_caught("no key stays in progress", |op, _| {
        if let Action::Claim(Write { lease, .. }) = &mut op.action {
            *lease = FOREVER;
        }
    });
}

#[test]
fn an_unknown_ending_that_deletes_its_record_is_caught() {
    is_caught("a doubt is never lost", |op, _| {
        if let Action::Update(write @ Write { result: None, .. }) = &op.action
            && write.lease.is_zero()
            && !write.head.is_empty()
        {
            op.action = Action::Release(write.owner);
        }
    });
}

#[test]
fn a_reopening_that_deletes_its_record_is_caught() {
    is_caught("no attempt number repeats after a doubt", |op, _| {
        if let Action::Update(Write { result: Some(result), owner, .. }) = &op.action
            && result[..] == [4]
        {
            op.action = Action::Release(*owner);
        }
    });
}
