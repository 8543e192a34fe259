//! The stores and the transactional mode, on real databases.

mod cancellation;
mod discarding;
mod fixture;
mod galera;
mod mysql;
mod mysql_hosting;
mod nesting;
mod opening;
mod postgres;
mod postgres_pooler;
mod postgres_standby;
mod postgres_urls;
mod records;
mod rivals;
mod servers;
mod sqlite;
mod sqlite_files;
mod transactions;
mod verification;

/// One test for each of these generic functions.
macro_rules! tests {
    ($store:ty, $attribute:meta, $($module:ident: [$($name:ident),* $(,)?]),* $(,)?) => {$($(
        #[tokio::test(flavor = "multi_thread", worker_threads = 2)]
        #[$attribute]
        async fn $name() {
            crate::$module::$name::<$store>().await;
        }
    )*)*};
}

/// What holds on all three databases.
macro_rules! everywhere {
    ($store:ty, $attribute:meta) => {
        crate::tests!($store, $attribute,
            opening: [
                ten_instances_start_together,
                a_newer_schema_is_refused,
                the_table_can_be_named,
                the_printed_ddl_can_be_applied_twice,
                a_store_opens_from_a_pool,
            ],
            transactions: [
                a_record_commits_with_the_work,
                a_rollback_leaves_neither,
                a_savepoint_follows_the_callers_transaction,
                a_failed_savepoint_spares_the_callers_writes,
                a_transaction_finds_its_own_records,
                the_operations_own_commit_does_not_end_the_unit,
                a_transaction_that_the_operation_ended_does_not_commit,
                the_modes_honour_each_other,
                an_expired_record_is_claimed_and_a_slow_claim_holds,
                a_poll_of_ten_thousand_is_claimed_at_once,
            ],
            rivals: [
                an_open_rival_is_reported,
                a_waiter_gets_what_the_rival_left,
                a_wait_that_runs_out_is_locked,
                an_inbox_whose_wait_runs_out_is_busy,
                a_waiter_lets_the_lease_holder_finish,
                a_stale_snapshot_shows_no_lapsed_lease,
                concurrent_replays_both_find_the_record,
                a_stale_snapshot_never_claims,
                racing_transactions_run_each_key_once,
                overlapping_polls_take_each_event_once,
            ],
            nesting: [
                a_dropped_nested_begin_spares_the_callers_writes,
                a_unit_whose_nesting_is_off_does_not_commit,
                a_handler_that_loses_the_callers_transaction_is_a_restart,
                writes_after_lost_begins_never_commit_by_themselves,
                a_begin_that_is_retried_after_a_failed_statement_stays_nested,
            ],
            discarding: [
                a_discard_records_the_result_without_the_writes,
                a_discard_keeps_every_claim_locked,
                a_discard_in_a_lost_transaction_is_a_restart,
                a_unit_inside_a_unit_discards_only_its_own_writes,
                a_dropped_discard_never_leaves_the_writes,
                no_claim_follows_the_operations_writes,
            ],
            verification: [
                an_engine_on_another_store_is_refused,
                a_pool_on_another_database_is_refused,
                a_wrapped_store_is_accepted_without_a_probe,
                two_spellings_of_one_database_are_accepted,
                a_store_that_is_down_is_no_mismatch,
            ],
            records: [a_malformed_row_troubles_only_its_key],
            cancellation: [
                a_dropped_transaction_is_whole_or_nothing,
                a_dropped_savepoint_is_whole_or_nothing,
                dropped_marks_never_stand,
                a_dropped_batch_does_not_confuse_the_next,
            ],
        );
    };
}

/// What holds on the databases that have a server and many writers.
macro_rules! on_servers {
    ($store:ty, $attribute:meta) => {
        crate::tests!($store, $attribute,
            nesting: [a_third_lost_begin_is_a_restart],
            servers: [
                an_open_transaction_stalls_no_other_key,
                an_open_poll_is_locked_to_others,
                unrelated_keys_do_not_conflict_at_any_level,
                a_surprise_among_updates_changes_only_its_own_reply,
                a_lone_write_does_not_wait_for_an_open_transaction,
                a_replay_gives_its_connection_back,
                a_unit_that_ran_gives_its_connection_back,
                a_pool_that_is_down_is_no_mismatch,
                a_lost_reply_is_uncertain,
                an_unconfirmed_commit_is_uncertain,
                the_store_resumes_after_an_outage,
                a_wrong_password_is_named_and_not_shown,
            ],
        );
    };
}

pub(crate) use {everywhere, on_servers, tests};
