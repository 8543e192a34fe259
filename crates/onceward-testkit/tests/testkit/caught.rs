//! Each bug is caught by the rule that it breaks, and for the right reason.

use std::sync::Arc;

use onceward_testkit::rules;

use crate::broken::{BrokenStore, Bug};

macro_rules! caught {
    ($($test:ident: $bug:ident breaks $rule:ident saying $message:literal;)*) => {$(
        #[tokio::test]
        #[should_panic(expected = $message)]
        async fn $test() {
            // Spawned, which also shows that a rule's future is `Send`.
            if let Err(failure) = tokio::spawn(rules::$rule(Arc::new(BrokenStore::new(Bug::$bug)))).await {
                std::panic::resume_unwind(failure.into_panic());
            }
        }
    )*};
}

caught! {
    a_racy_claim: ClaimIsNotAtomic breaks one_of_many_claims_wins saying "racers won";
    a_racy_reclaim: ClaimIsNotAtomic breaks one_of_many_claims_wins_an_expired_record saying "racers won";
    a_racy_takeover: TakeoverIsNotAtomic breaks one_of_many_takeovers_wins saying "racers won";
    a_racy_completion: UpdateIsNotAtomic breaks a_takeover_and_a_completion_exclude_each_other saying "racers won";
    a_racy_renewal: UpdateIsNotAtomic breaks a_takeover_and_a_renewal_exclude_each_other saying "racers won";
    a_racy_release: ReleaseIsNotAtomic breaks a_release_excludes_a_takeover_and_a_completion saying "racers won";
    an_ignored_owner: IgnoresOwner breaks only_the_owner_updates_or_releases saying "left: Applied";
    a_released_result: ReleasesDoneRecords breaks a_done_record_is_neither_updated_nor_released saying "Release(";
    a_refused_late_renewal: RefusesLapsedOwner breaks a_lapsed_lease_still_belongs_to_its_owner saying "got Refused";
    a_read_after_expiry: NoExpiryOnAccess breaks a_record_expires_after_its_lease_and_keep saying "expired record";
    expiry_left_to_sweeps: NoExpiryOnAccess breaks an_expired_record_counts_as_absent saying "right: None";
    a_shrinking_head: AcceptsShorterHead breaks an_update_replaces_the_head_only_by_a_longer_one saying "the head is";
    an_ignored_version: TakeoverIgnoresVersion breaks a_takeover_needs_the_exact_version saying "left: Applied";
    a_leftover_result: TakeoverKeepsResult breaks a_takeover_replaces_the_whole_record saying "the result is";
    a_claim_applied_twice: OwnClaimIsApplied breaks every_action_is_harmless_when_sent_twice saying "not shown";
    a_replay_that_writes: ReplayProlongs breaks a_claim_shows_an_existing_record_and_writes_nothing saying "expires_at";
    an_unmoved_expiry: UpdateKeepsExpiry breaks a_write_postpones_expiry saying "is absent";
    replies_out_of_order: RepliesInIdOrder breaks a_full_mixed_batch_is_answered_in_order saying "of the batch";
    ids_compared_as_text: IdsIgnoreCase breaks ids_that_differ_in_one_byte_are_different_records saying "got Found";
    heads_stored_as_text: HeadEndsAtNul breaks heads_and_results_are_any_bytes saying "the head is";
    a_cut_result: CutsLargeResults breaks a_large_result_is_kept_whole saying "the result is";
    narrow_timestamps: TimesEndIn2038 breaks forever_does_not_overflow saying "expires `keep` after";
    a_swept_unknown_record: SweepsLapsedRecords breaks a_sweep_removes_no_live_record saying "is absent";
    an_unbounded_sweep: SweepHasNoLimit breaks sweeps_are_bounded_and_come_to_an_end saying "about 40";
    a_listed_expired_record: ScanShowsExpired breaks a_scan_shows_unexpired_records_as_they_are saying "left == right";
    a_gap_between_pages: ScanSkipsAfterCursor breaks following_the_cursors_gives_every_record saying "missed";
    a_wildcard_prefix: PrefixHasWildcards breaks a_scan_matches_its_prefix_as_bytes saying "3f]";
    a_done_record_listed_as_lapsed: DoneCountsAsLapsed breaks a_scan_for_lapsed_records_finds_just_those saying "left == right";
    a_leaked_password: ShowsPassword breaks a_store_describes_itself saying "password";
}
