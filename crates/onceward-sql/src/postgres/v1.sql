CREATE TABLE IF NOT EXISTS {table} (
    lease_until bigint NOT NULL,
    expires_at bigint NOT NULL,
    id bytea PRIMARY KEY,
    owner bytea NOT NULL,
    head bytea NOT NULL,
    result bytea
);
-- Each row is in one of these two.
CREATE INDEX IF NOT EXISTS "{name}_done" ON {table} (expires_at) WHERE result IS NOT NULL;
CREATE INDEX IF NOT EXISTS "{name}_open" ON {table} (expires_at) WHERE result IS NULL;

-- Applies a batch that is sorted by id. For each operation that wrote nothing it returns the stored row, if any.
--
-- kinds: 0 read, 1 claim, 2 claim of an expired record, 3 takeover, 4 update, 5 release.
-- mode: 'leased', or in the application's transaction 'report' or 'await'.
--
-- A write waits for an uncommitted row, so transactions announce theirs with advisory locks, which can be tried. Only
-- the rows decide: where there is no announcement, lock_timeout ends the wait.
CREATE OR REPLACE FUNCTION {apply}(
    mode text, wait_ms integer, kinds smallint[], locks bigint[], ids bytea[], owners bytea[], heads bytea[],
    results bytea[], leases bigint[], keeps bigint[], seen_owners bytea[], seen_leases bigint[], seen_dones boolean[]
) RETURNS TABLE (
    id bytea, owner bytea, head bytea, result bytea, lease_until bigint, expires_at bigint,
    present boolean, blocked boolean, read_at bigint
)
LANGUAGE plpgsql
-- Plans are kept, and may be made while the table is empty. With these settings, and with joins on = ANY, which can't
-- be hashed or merged, the only plan is a lookup for each id.
SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off
SET lock_timeout = '1s'
AS $function$
#variable_conflict use_column
DECLARE
    now_ms bigint := floor(date_part('epoch', clock_timestamp()) * 1000);
    -- There, reading an absent id would conflict with the claims of all its neighbours.
    blind boolean := mode <> 'leased' AND current_setting('transaction_isolation') = 'serializable';
    salt bigint := '{table}'::regclass::oid;
    announced integer;
    announces boolean;
    free boolean[];
    written bytea[] := '{}';
BEGIN
    IF mode = 'leased' THEN
        IF current_setting('synchronous_commit') = 'off' THEN
            PERFORM set_config('synchronous_commit', 'on', true);
        END IF;
    ELSE
        -- The server's lock table has room for 64 locks a transaction.
        announced := coalesce(nullif(current_setting('onceward.locks', true), ''), '0')::integer + cardinality(ids);
        PERFORM set_config('onceward.locks', announced::text, true);
        announces := announced <= 48;
    END IF;
    PERFORM set_config('lock_timeout', wait_ms::text, true);

    BEGIN
        -- Null for what only reads, and false for what a transaction has announced.
        free := ARRAY(
            SELECT CASE
                WHEN op.kind = 0 THEN NULL
                WHEN op.kind = 1 AND NOT blind AND (SELECT true FROM {table} r WHERE r.id = op.id) THEN NULL
                WHEN mode = 'leased' THEN pg_try_advisory_xact_lock_shared(op.lock # salt)
                WHEN mode = 'report' AND announces THEN pg_try_advisory_xact_lock(op.lock # salt)
                ELSE true
            END
            FROM unnest(kinds, ids, locks) AS op(kind, id, lock)
        );
        IF kinds && '{1,2}' AND true = ANY (free) THEN
            WITH new AS (
                INSERT INTO {table} (id, owner, head, result, lease_until, expires_at)
                SELECT op.id, op.owner, op.head, op.result, now_ms + op.lease, now_ms + op.lease + op.keep
                FROM unnest(kinds, free, ids, owners, heads, results, leases, keeps)
                    AS op(kind, free, id, owner, head, result, lease, keep)
                WHERE op.free AND op.kind IN (1, 2)
                ON CONFLICT DO NOTHING
                RETURNING id
            )
            SELECT ARRAY(SELECT id FROM new) INTO written;
        END IF;
        IF kinds && '{2,3,4}' THEN
            WITH changed AS (
                UPDATE {table} r SET
                    owner = op.owner,
                    head = CASE WHEN op.kind = 4 AND length(r.head) >= length(op.head) THEN r.head ELSE op.head END,
                    result = op.result,
                    lease_until = now_ms + op.lease,
                    expires_at = now_ms + op.lease + op.keep
                FROM unnest(kinds, free, ids, owners, heads, results, leases, keeps, seen_owners, seen_leases, seen_dones)
                    AS op(kind, free, id, owner, head, result, lease, keep, seen_owner, seen_lease, seen_done)
                WHERE op.free AND op.kind IN (2, 3, 4) AND r.id = ANY (ARRAY[op.id]) AND CASE
                    WHEN r.expires_at <= now_ms THEN op.kind = 2
                    -- A malformed row has the version of an unreadable record.
                    WHEN op.kind = 3 AND (length(r.owner) <> 16 OR length(r.result) = 0) THEN
                        (op.seen_owner, op.seen_lease, op.seen_done) = (decode(repeat('00', 16), 'hex'), 0, true)
                    WHEN op.kind = 3 THEN
                        (r.owner, r.lease_until, r.result IS NOT NULL) = (op.seen_owner, op.seen_lease, op.seen_done)
                    ELSE op.kind = 4 AND r.owner = op.owner AND r.result IS NULL
                END
                RETURNING r.id
            )
            SELECT written || ARRAY(SELECT id FROM changed) INTO written;
        END IF;
        IF 5 = ANY (kinds) THEN
            WITH released AS (
                DELETE FROM {table} r
                USING unnest(kinds, free, ids, seen_owners) AS op(kind, free, id, seen_owner)
                WHERE op.free AND op.kind = 5 AND r.id = ANY (ARRAY[op.id])
                    AND CASE WHEN r.expires_at > now_ms THEN r.owner = op.seen_owner AND r.result IS NULL END
                RETURNING r.id
            )
            SELECT written || ARRAY(SELECT id FROM released) INTO written;
        END IF;
    EXCEPTION WHEN lock_not_available THEN
        -- The block is undone. One by one and with no patience, the operations show which of them are held.
        IF cardinality(ids) <= 256 AND wait_ms > 5 THEN
            FOR i IN 1..cardinality(ids) LOOP
                RETURN QUERY SELECT * FROM {apply}(
                    mode, 5, kinds[i:i], locks[i:i], ids[i:i], owners[i:i], heads[i:i], results[i:i], leases[i:i],
                    keeps[i:i], seen_owners[i:i], seen_leases[i:i], seen_dones[i:i]
                );
            END LOOP;
            RETURN;
        END IF;
        written := '{}';
        free := array_fill(false, ARRAY[cardinality(ids)]);
    END;

    -- Waiting for the rows, and not for the announcements, spares a replay the wait for another replay.
    IF mode = 'await' AND announces THEN
        PERFORM pg_try_advisory_xact_lock(op.lock # salt) FROM unnest(ids, locks) AS op(id, lock)
        WHERE op.id = ANY (written);
    END IF;

    IF cardinality(written) < cardinality(ids) THEN
        now_ms := floor(date_part('epoch', clock_timestamp()) * 1000);
        RETURN QUERY
            SELECT op.id, coalesce(r.owner, ''), coalesce(r.head, ''), r.result, coalesce(r.lease_until, 0),
                coalesce(r.expires_at, 0), r.id IS NOT NULL, op.free IS FALSE, now_ms
            FROM unnest(ids, free) AS op(id, free) LEFT JOIN {table} r ON r.id = ANY (ARRAY[op.id])
            WHERE op.id NOT IN (SELECT unnest(written));
    END IF;
END
$function$;

-- Applies a lone claim of a new key, or a lone update, at a fraction of the other function's cost. Where it answers
-- false it has written nothing, and the other function finds out why.
CREATE OR REPLACE FUNCTION {write}(
    leased boolean, claims boolean, new_id bytea, new_owner bytea, new_head bytea, new_result bytea,
    lease bigint, keep bigint, lock bigint
) RETURNS boolean
LANGUAGE plpgsql
SET enable_seqscan = off SET lock_timeout = '250ms'
AS $function$
DECLARE
    now_ms bigint := floor(date_part('epoch', clock_timestamp()) * 1000);
BEGIN
    lock := lock # '{table}'::regclass::oid::bigint;
    IF NOT (CASE WHEN leased THEN pg_try_advisory_xact_lock_shared(lock) ELSE pg_try_advisory_xact_lock(lock) END) THEN
        RETURN false;
    END IF;
    IF leased AND current_setting('synchronous_commit') = 'off' THEN
        PERFORM set_config('synchronous_commit', 'on', true);
    END IF;
    IF claims THEN
        INSERT INTO {table} (id, owner, head, result, lease_until, expires_at)
        VALUES (new_id, new_owner, new_head, new_result, now_ms + lease, now_ms + lease + keep)
        ON CONFLICT DO NOTHING;
    ELSE
        UPDATE {table} SET
            head = CASE WHEN length(head) >= length(new_head) THEN head ELSE new_head END,
            result = new_result, lease_until = now_ms + lease, expires_at = now_ms + lease + keep
        -- The CASE keeps the planner from the index of open records.
        WHERE id = new_id AND CASE WHEN expires_at > now_ms THEN owner = new_owner AND result IS NULL END;
    END IF;
    RETURN FOUND;
END
$function$;
