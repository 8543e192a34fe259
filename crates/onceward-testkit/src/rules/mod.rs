//! The rules of the store contract, one function each. [`conformance!`](crate::conformance) runs them all.
//!
//! A rule panics if the store breaks it. It writes under random ids, leaves only records that expire within hours,
//! and judges time by the store's own clock, which must run. Cancelling a rule stops it, and may leave its records.

mod actions;
mod batches;
mod data;
mod probe;
mod races;
mod scans;
mod time;

/// Calls a macro with the list of all rules. A rule that is missing here is dead code.
#[doc(hidden)]
#[macro_export]
macro_rules! __with_rules {
    ([$($then:tt)*] $($argument:tt)*) => {
        $($then)*! {
            $($argument)*
            actions: [
                a_read_of_nothing_is_absent,
                a_claim_makes_an_absent_record,
                a_claim_shows_an_existing_record_and_writes_nothing,
                a_takeover_replaces_the_whole_record,
                a_takeover_needs_the_exact_version,
                an_update_renews_or_ends_the_lease,
                an_update_with_a_result_completes_the_record,
                a_lapsed_lease_still_belongs_to_its_owner,
                an_update_replaces_the_head_only_by_a_longer_one,
                only_the_owner_updates_or_releases,
                a_done_record_is_neither_updated_nor_released,
                an_absent_record_is_neither_updated_nor_released,
                a_release_frees_the_id,
                a_superseded_owner_changes_nothing,
                every_action_is_harmless_when_sent_twice,
                apply_now_agrees_with_apply,
            ]
            batches: [
                a_full_mixed_batch_is_answered_in_order,
                a_full_batch_of_one_action_is_applied,
                a_dropped_call_does_not_disturb_the_next,
            ]
            data: [
                heads_and_results_are_any_bytes,
                owners_are_any_bytes,
                a_large_result_is_kept_whole,
                ids_that_differ_in_one_byte_are_different_records,
                a_store_describes_itself,
            ]
            races: [
                one_of_many_claims_wins,
                one_of_many_claims_wins_an_expired_record,
                one_of_many_takeovers_wins,
                a_takeover_and_a_completion_exclude_each_other,
                a_takeover_and_a_renewal_exclude_each_other,
                a_release_excludes_a_takeover_and_a_completion,
                claims_that_race_a_release_have_one_winner_at_most,
                the_longest_of_concurrent_heads_stays,
                batches_in_opposite_orders_do_not_deadlock,
            ]
            scans: [
                a_scan_shows_unexpired_records_as_they_are,
                following_the_cursors_gives_every_record,
                a_scan_matches_its_prefix_as_bytes,
                a_scan_for_lapsed_records_finds_just_those,
            ]
            time: [
                a_record_expires_after_its_lease_and_keep,
                an_expired_record_counts_as_absent,
                a_write_postpones_expiry,
                a_completion_can_bring_expiry_forward,
                forever_does_not_overflow,
                a_sweep_removes_no_live_record,
                sweeps_are_bounded_and_come_to_an_end,
            ]
        }
    };
}

macro_rules! export {
    ($($module:ident: [$($rule:ident,)*])*) => {
        $(pub use self::$module::{$($rule),*};)*
    };
}

__with_rules!([export]);
