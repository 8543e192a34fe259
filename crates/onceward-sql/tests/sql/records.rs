//! Rows that the store did not write.

use onceward::store::{Action, Database, Op, Record, Reply, Rivals, Scan, Transaction};

use crate::fixture::*;

pub(crate) async fn a_malformed_row_troubles_only_its_key<S: Subject>() {
    let fixture = Fixture::<S>::new().await;
    let damages: &[_] = match fixture.url.split(':').next() {
        Some("sqlite") => &["result = x''", "owner = x'00'", "owner = 7", "lease_until = 'soon'"],
        Some("mysql") => &["result = ''"],
        _ => &["result = ''", "owner = 'short'"],
    };
    let is_unreadable = |found: &Record| {
        *found == Record { expires_at: found.expires_at, ..Record::unreadable(found.read_at) }
    };
    for damage in damages {
        let (op, other) = (claim(), claim());
        fixture.holding(&op).await.commit(Some(&completion(&op))).await.unwrap();
        fixture.sql(&format!("UPDATE onceward_records SET {damage}")).await;

        let replies = fixture.store.apply(&[duplicate(&op), other.clone()]).await.unwrap();
        let [Reply::Found(found), Reply::Applied] = &replies[..] else { panic!("{damage}: {replies:?}") };
        assert!(is_unreadable(found), "{damage}: {found:?}");

        let mut unit = fixture.database.begin().await.unwrap();
        let replies = unit.apply(&[duplicate(&op), claim()], Rivals::Report).await.unwrap();
        assert!(matches!(&replies[..], [Reply::Found(found), Reply::Applied] if is_unreadable(found)));
        unit.rollback().await.unwrap();

        let page = fixture.store.scan(&Scan { limit: 10, ..Scan::default() }).await.unwrap();
        assert_eq!(page.records.len(), 2);
        assert!(page.records.iter().all(|(id, found)| is_unreadable(found) == (*id == op.id)), "{damage}");

        // As an operator forgets a key.
        let write = running();
        for action in [Action::TakeOver(found.version(), write.clone()), Action::Release(write.owner)] {
            assert_eq!(fixture.leased(&Op { id: op.id, action }).await, Reply::Applied, "{damage}");
        }
        fixture.sql("DELETE FROM onceward_records").await;
    }
}
