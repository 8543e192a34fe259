-- Applies a batch that is sorted by id. It returns a row for every operation, which either says that it was written or
-- holds the stored record, if any. It takes the place of both functions of version 1.
--
-- kinds: 0 read, 1 claim, 2 claim of an expired record, 3 takeover, 4 update, 5 release.
-- mode: 'leased', or in the application's transaction 'report' or 'await'.
--
-- A write waits for an uncommitted row, so transactions announce theirs with advisory locks, which can be tried. Only
-- the rows decide: where there is no announcement, lock_timeout ends the wait.
CREATE OR REPLACE FUNCTION {batch}(
    mode text, wait_ms integer, kinds smallint[], locks bigint[], ids bytea[], owners bytea[], heads bytea[],
    results bytea[], leases bigint[], keeps bigint[], seen_owners bytea[], seen_leases bigint[], seen_dones boolean[]
) RETURNS TABLE (
    id bytea, owner bytea, head bytea, result bytea, lease_until bigint, expires_at bigint,
    written boolean, present boolean, blocked boolean, read_at bigint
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
    written_ids bytea[] := '{}';
    resent boolean;
    sought bytea;
BEGIN
    IF mode = 'leased' THEN
        IF current_setting('synchronous_commit') = 'off' THEN
            PERFORM set_config('synchronous_commit', 'on', true);
        END IF;
        -- Only a warning tells that the commit stopped waiting for its standby.
        PERFORM set_config('client_min_messages', 'warning', true);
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
            SELECT ARRAY(SELECT id FROM new) INTO written_ids;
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
            SELECT written_ids || ARRAY(SELECT id FROM changed) INTO written_ids;
        END IF;
        IF 5 = ANY (kinds) THEN
            WITH released AS (
                DELETE FROM {table} r
                USING unnest(kinds, free, ids, seen_owners) AS op(kind, free, id, seen_owner)
                WHERE op.free AND op.kind = 5 AND r.id = ANY (ARRAY[op.id])
                    AND CASE WHEN r.expires_at > now_ms THEN r.owner = op.seen_owner AND r.result IS NULL END
                RETURNING r.id
            )
            SELECT written_ids || ARRAY(SELECT id FROM released) INTO written_ids;
        END IF;
    EXCEPTION WHEN lock_not_available THEN
        -- The block is undone. One by one and with no patience, the operations show which of them are held.
        IF cardinality(ids) <= 256 AND wait_ms > 5 THEN
            FOR i IN 1..cardinality(ids) LOOP
                RETURN QUERY SELECT * FROM {batch}(
                    mode, 5, kinds[i:i], locks[i:i], ids[i:i], owners[i:i], heads[i:i], results[i:i], leases[i:i],
                    keeps[i:i], seen_owners[i:i], seen_leases[i:i], seen_dones[i:i]
                );
            END LOOP;
            RETURN;
        END IF;
        written_ids := '{}';
        free := array_fill(false, ARRAY[cardinality(ids)]);
    END;

    -- Waiting for the rows, and not for the announcements, spares a replay the wait for another replay.
    IF mode = 'await' AND announces THEN
        PERFORM pg_try_advisory_xact_lock(op.lock # salt) FROM unnest(ids, locks) AS op(id, lock)
        WHERE op.id = ANY (written_ids);
    END IF;

    owner := ''; head := ''; lease_until := 0; expires_at := 0; read_at := now_ms;
    written := true; present := false; blocked := false;
    FOREACH id IN ARRAY written_ids LOOP
        RETURN NEXT;
    END LOOP;
    IF cardinality(written_ids) = cardinality(ids) THEN
        RETURN;
    END IF;

    written := false;
    read_at := floor(date_part('epoch', clock_timestamp()) * 1000);
    FOR id, owner, head, result, lease_until, expires_at, present, blocked, resent IN
        SELECT op.id, coalesce(r.owner, ''), coalesce(r.head, ''), r.result, coalesce(r.lease_until, 0),
            coalesce(r.expires_at, 0), r.id IS NOT NULL, op.free IS FALSE, r.owner = op.owner
        FROM unnest(ids, free, owners) AS op(id, free, owner) LEFT JOIN {table} r ON r.id = ANY (ARRAY[op.id])
        WHERE op.id NOT IN (SELECT unnest(written_ids))
    LOOP
        -- The first copy of this write may be visible although no standby has it. A row lock is logged, so with it this
        -- commit waits until the standby has all that came before.
        IF resent AND mode = 'leased' AND NOT blocked THEN
            sought := id;
            PERFORM FROM {table} r WHERE r.id = sought FOR KEY SHARE SKIP LOCKED;
            present := FOUND;
            blocked := NOT present;
        END IF;
        RETURN NEXT;
    END LOOP;
END
$function$;
