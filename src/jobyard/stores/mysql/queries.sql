-- MySQL's own statements. The layout and the conventions are in ../sql/queries.sql.
--
-- MySQL has no partial index, and MariaDB 10.6 no descending one. Generated columns stand in for
-- both, and most of these statements differ from the shared ones only by naming them.
--
-- Only MySQL reads a /*!80000 comment */. It sorts all the rows of a subquery unless the ORDER BY
-- has the columns that the outer query fixes, and MariaDB may sort them if it has.

-- name: clock
SELECT TIMESTAMPDIFF(MICROSECOND, '1970-01-01', UTC_TIMESTAMP(6)),
    (SELECT value FROM jobyard_entries WHERE kind = 'schema' AND name = 'version' AND part = '');

-- Adding

-- The next two join the entries, which the server reads as constants. Subqueries would slow a single
-- enqueue by a sixth, and JSON_TABLE by as much again.

-- name: add_one_ready
INSERT INTO jobyard_jobs
    (task, queue, priority, options, label, description, pool, id, args, args_size,
        state, created_at, due_at)
SELECT :task, :queue, :priority, :options, :label, :description, :pool, :id, :args,
    :length DIV 4096 * 4096, 'ready',
    TIMESTAMPDIFF(MICROSECOND, '1970-01-01', UTC_TIMESTAMP(6)),
    TIMESTAMPDIFF(MICROSECOND, '1970-01-01', UTC_TIMESTAMP(6))
FROM jobyard_entries AS version LEFT JOIN jobyard_entries AS capacity
    ON capacity.kind = 'capacity' AND capacity.name = :queue AND capacity.part = ''
WHERE version.kind = 'schema' AND version.name = 'version' AND version.part = ''
    AND version.value = :version AND capacity.name IS NULL;

-- name: add_ready
INSERT INTO jobyard_jobs
    (task, queue, priority, options, label, description, pool, id, args, args_size,
        state, created_at, due_at)
SELECT :task, :queue, :priority, :options, :label, :description, :pool, id, args,
    CHAR_LENGTH(args) DIV 4096 * 4096, 'ready',
    TIMESTAMPDIFF(MICROSECOND, '1970-01-01', UTC_TIMESTAMP(6)),
    TIMESTAMPDIFF(MICROSECOND, '1970-01-01', UTC_TIMESTAMP(6))
FROM JSON_TABLE(CONVERT(:jobs USING utf8mb4), '$[*]' COLUMNS (
    id VARCHAR(255) CHARACTER SET utf8mb4 PATH '$[0]',
    args LONGTEXT CHARACTER SET utf8mb4 PATH '$[1]'
)) AS jobs, jobyard_entries AS version LEFT JOIN jobyard_entries AS capacity
    ON capacity.kind = 'capacity' AND capacity.name = :queue AND capacity.part = ''
WHERE version.kind = 'schema' AND version.name = 'version' AND version.part = ''
    AND version.value = :version AND capacity.name IS NULL;

-- name: find_conflicts
SELECT 'id', id, stop_request FROM jobyard_jobs FORCE INDEX (by_id) WHERE id IN (:ids)
UNION ALL
SELECT COALESCE(stop_request, 'key'), unique_key, id
FROM jobyard_jobs FORCE INDEX (by_unique_key) WHERE held_key IN (:keys)
UNION ALL
SELECT kind, name, value FROM jobyard_entries
WHERE kind = 'capacity' AND name IN (:queues) AND part = ''
UNION ALL
SELECT kind, name, value FROM jobyard_entries WHERE kind = 'schema' AND name = 'version';

-- name: lock_keys_at_once
-- An insert would wait a whole second for them, the least that can be set.
SELECT 1 FROM jobyard_jobs FORCE INDEX (by_unique_key) WHERE held_key IN (:keys) FOR UPDATE NOWAIT;

-- Claiming

-- name: queue_uses
SELECT NULL, NULL, NULL,
    (SELECT wake_at FROM jobyard_jobs FORCE INDEX (by_wake)
        WHERE wake_at IS NOT NULL ORDER BY wake_at LIMIT 1),
    (SELECT 1 FROM jobyard_entries FORCE INDEX (PRIMARY) WHERE kind = 'unfilled' LIMIT 1) IS NOT NULL,
    NULL
UNION ALL
SELECT wanted.name, settings.value,
    (SELECT value FROM jobyard_entries WHERE kind = 'rate' AND name = wanted.name AND part = ''),
    CASE WHEN settings.value IS NULL THEN 0 ELSE (
        SELECT COUNT(*) FROM jobyard_jobs FORCE INDEX (by_state)
        WHERE state = 'running' AND queue = wanted.name
    ) END,
    (SELECT 1 FROM jobyard_jobs FORCE INDEX (by_wide_group)
        WHERE wide_group_queue = wanted.name LIMIT 1) IS NOT NULL,
    (SELECT 1 FROM jobyard_entries WHERE kind = 'group' AND name = wanted.name LIMIT 1) IS NOT NULL
        OR (SELECT 1 FROM jobyard_entries WHERE kind = 'group_hold' AND name = wanted.name LIMIT 1)
        IS NOT NULL
FROM (SELECT :queues AS name) AS wanted LEFT JOIN jobyard_entries AS settings FORCE INDEX (PRIMARY)
    ON settings.kind = 'queue' AND settings.name = wanted.name AND settings.part = ''
WHERE (SELECT 1 FROM jobyard_jobs FORCE INDEX (by_state)
    WHERE state = 'ready' AND queue = wanted.name LIMIT 1) IS NOT NULL;

-- name: ready_ranges
-- MariaDB cannot put a limit on this count, so a range is counted only once it has proved short.
SELECT wanted.name, ranges.is_grouped, ranges.pool, COALESCE(
    (SELECT :most FROM jobyard_jobs FORCE INDEX (by_state)
        WHERE state = 'ready' AND queue = wanted.name
            AND is_grouped = ranges.is_grouped AND pool = ranges.pool LIMIT 1 OFFSET :most),
    (SELECT COUNT(*) FROM jobyard_jobs FORCE INDEX (by_state)
        WHERE state = 'ready' AND queue = wanted.name
            AND is_grouped = ranges.is_grouped AND pool = ranges.pool)
)
FROM (SELECT :queues AS name) AS wanted STRAIGHT_JOIN (
    SELECT FALSE AS is_grouped, 'unknown' AS pool
    UNION ALL SELECT FALSE, 'serial' UNION ALL SELECT FALSE, 'shared'
    UNION ALL SELECT TRUE, 'unknown' UNION ALL SELECT TRUE, 'serial' UNION ALL SELECT TRUE, 'shared'
) AS ranges
WHERE (SELECT 1 FROM jobyard_jobs FORCE INDEX (by_state)
        WHERE state = 'ready' AND queue = wanted.name LIMIT 1) IS NOT NULL
    AND (SELECT 1 FROM jobyard_jobs FORCE INDEX (by_state)
        WHERE state = 'ready' AND queue = wanted.name
            AND is_grouped = ranges.is_grouped AND pool = ranges.pool LIMIT 1) IS NOT NULL;

-- name: lock_ready
SELECT * FROM jobyard_jobs FORCE INDEX (by_state)
WHERE state = 'ready' AND queue = :queue AND is_grouped = FALSE AND pool = :pool
    AND (expires_at IS NULL OR expires_at > :now)
ORDER BY priority_rank, seq LIMIT :limit FOR UPDATE SKIP LOCKED;

-- name: lock_ready_in_window
SELECT * FROM jobyard_jobs FORCE INDEX (by_state)
WHERE state = 'ready' AND queue = :queue AND is_grouped = FALSE AND pool = :pool
    AND priority_rank = 0 - :priority AND seq > :after AND seq <= :until AND task IN (:tasks)
    AND (expires_at IS NULL OR expires_at > :now)
ORDER BY seq LIMIT :limit FOR UPDATE SKIP LOCKED;

-- name: lock_ready_grouped
SELECT *, group_limit FROM jobyard_jobs FORCE INDEX (by_grouped_ready)
WHERE grouped_ready_queue = :queue AND pool = :pool AND (expires_at IS NULL OR expires_at > :now)
ORDER BY priority_rank, grouped_ready_at, seq LIMIT :limit FOR UPDATE SKIP LOCKED;

-- name: queues_with_wide_groups
SELECT wanted.name FROM (SELECT :queues AS name) AS wanted WHERE (
    SELECT 1 FROM jobyard_jobs FORCE INDEX (by_wide_group) WHERE wide_group_queue = wanted.name LIMIT 1
) IS NOT NULL;

-- name: complete
-- :results is one result, or else a mapping that becomes CASE seq WHEN … THEN … END.
UPDATE jobyard_jobs FORCE INDEX (PRIMARY)
SET state = 'completed', finished_at = :now, prune_at = :prune_at, notes = NULL, group_slot = NULL,
    result = :results
WHERE seq IN (:seqs) AND token = :token AND state = 'running' AND stop_request IS NULL
    AND NOT has_successor;

-- Groups

-- name: group_heads
SELECT wanted.name, head.seq, head.state, head.due_at, head.group_limit,
    (SELECT COUNT(*) FROM jobyard_jobs FORCE INDEX (by_group)
        WHERE queue = :queue AND group_name = wanted.name AND group_slot = 'held'),
    CASE WHEN head.group_limit = 1 THEN 0 ELSE (
        SELECT COUNT(CASE WHEN state = 'ready' OR is_throttled THEN 1 END) FROM jobyard_jobs FORCE INDEX (by_group)
        WHERE queue = :queue AND group_name = wanted.name AND group_slot = 'held'
    ) END,
    head.unique_key IS NOT NULL
FROM (SELECT :groups AS name) AS wanted STRAIGHT_JOIN jobyard_jobs AS head FORCE INDEX (PRIMARY)
WHERE head.seq = (
    SELECT seq FROM jobyard_jobs FORCE INDEX (by_group)
    WHERE queue = :queue AND group_name = wanted.name AND group_slot = 'waiting'
    ORDER BY /*!80000 group_name, group_slot, */ due_at, seq LIMIT 1
);

-- Scopes

-- name: create_locks
-- An insert would wait for the holder of a row that is there, so the join leaves those out. At READ
-- COMMITTED it takes no lock. Only a transaction that is creating the same row is waited for.
INSERT INTO jobyard_entries (kind, name, part, value, expires_at)
SELECT 'lock', wanted.name, '', '', :expires_at
FROM (SELECT :names AS name) AS wanted LEFT JOIN jobyard_entries AS present FORCE INDEX (PRIMARY)
    ON present.kind = 'lock' AND present.name = wanted.name AND present.part = ''
WHERE present.name IS NULL
ON DUPLICATE KEY UPDATE value = '';

-- name: wait_for_locks
-- The update locks a row that is there, and writes nothing.
INSERT INTO jobyard_entries (kind, name, part, value, expires_at)
SELECT 'lock', name, '', '', :expires_at FROM (SELECT :names AS name) AS wanted
ON DUPLICATE KEY UPDATE value = '';

-- name: try_locks
-- The join finds each by key. Given a list, the server may scan and lock all of the kind.
SELECT entry.name FROM (SELECT :names AS name) AS wanted
STRAIGHT_JOIN jobyard_entries AS entry FORCE INDEX (PRIMARY)
WHERE entry.kind = 'lock' AND entry.name = wanted.name AND entry.part = '' FOR UPDATE SKIP LOCKED;

-- name: lock_unfilled
SELECT name, value FROM jobyard_entries FORCE INDEX (PRIMARY) WHERE kind = 'unfilled'
LIMIT :limit FOR UPDATE SKIP LOCKED;

-- Loading jobs for the rules

-- name: ancestors
WITH RECURSIVE chain (id, seq, parent) AS (
    SELECT id, seq, parent FROM jobyard_jobs FORCE INDEX (by_id) WHERE id IN (:ids)
    UNION
    SELECT flow.id, flow.seq, flow.parent
    FROM chain STRAIGHT_JOIN jobyard_jobs AS flow FORCE INDEX (by_id) WHERE flow.id = chain.parent
)
SELECT id, seq, parent FROM chain;

-- A locking scan also waits for the row just past its range, which may be a caller's, and not yet
-- committed. So the next three only look, and the rows are then locked by key.

-- name: member_seqs
SELECT seq FROM jobyard_jobs FORCE INDEX (by_parent)
WHERE parent = :parent AND position >= :start ORDER BY position LIMIT :limit;

-- name: throttled_seqs
SELECT seq FROM jobyard_jobs FORCE INDEX (by_group)
WHERE queue = :queue AND group_name >= :first AND (group_name = :last OR :last IS NULL)
    AND group_slot = 'held' AND is_throttled
ORDER BY group_name LIMIT :limit;

-- name: running_seqs
SELECT seq FROM jobyard_jobs FORCE INDEX (by_state) WHERE state = 'running' AND token = :token;

-- The sweep

-- name: pending_maintenance
SELECT
    (SELECT wake_at FROM jobyard_jobs FORCE INDEX (by_wake)
        WHERE wake_at IS NOT NULL ORDER BY wake_at LIMIT 1),
    EXISTS (SELECT 1 FROM jobyard_jobs FORCE INDEX (by_expiry)
        WHERE expiry <= :now AND state <> 'running'),
    EXISTS (SELECT 1 FROM jobyard_jobs FORCE INDEX (by_state)
        WHERE state = 'running' AND lease_until < :now),
    EXISTS (SELECT 1 FROM jobyard_jobs FORCE INDEX (by_prune) WHERE prune_at <= :now),
    EXISTS (SELECT 1 FROM jobyard_entries WHERE expires_at <= :now)
        OR EXISTS (SELECT 1 FROM jobyard_job_counts WHERE minute > 0 AND minute < :oldest_minute)
        OR EXISTS (SELECT 1 FROM jobyard_job_counts WHERE minute = 0 AND shard >= :shards);

-- name: lock_expired
SELECT * FROM jobyard_jobs FORCE INDEX (by_expiry) WHERE expiry <= :at AND state <> 'running'
ORDER BY expiry LIMIT :limit FOR UPDATE SKIP LOCKED;

-- MariaDB takes a hint only in a multi-table DELETE, in which MySQL scans a small table all the
-- same. So in the next five, MySQL reads the first comment, and MariaDB the other two.

-- name: delete_jobs
DELETE /*+ INDEX(jobyard_jobs PRIMARY) */ /*M! jobyard_jobs */
FROM jobyard_jobs /*M! FORCE INDEX (PRIMARY) */
WHERE seq IN (:seqs);

-- name: delete_records
DELETE /*+ INDEX(jobyard_records PRIMARY) */ /*M! jobyard_records */
FROM jobyard_records /*M! FORCE INDEX (PRIMARY) */
WHERE job = :job AND kind = :kind AND number BETWEEN :first AND :last;

-- name: delete_all_records
DELETE /*+ INDEX(jobyard_records PRIMARY) */ /*M! jobyard_records */
FROM jobyard_records /*M! FORCE INDEX (PRIMARY) */
WHERE job IN (:seqs);

-- name: delete_history
DELETE /*+ INDEX(jobyard_job_counts PRIMARY) */ /*M! jobyard_job_counts */
FROM jobyard_job_counts /*M! FORCE INDEX (PRIMARY) */
WHERE minute > 0 AND minute < :oldest_minute;

-- name: delete_callers_counts
DELETE /*+ INDEX(jobyard_job_counts PRIMARY) */ /*M! jobyard_job_counts */
FROM jobyard_job_counts /*M! FORCE INDEX (PRIMARY) */
WHERE minute = 0 AND queue = :queue AND state = :state AND shard IN (:shards);

-- Records, counts and entries

-- name: insert_records
-- The rows follow.
INSERT INTO jobyard_records (job, kind, name, number, created_at, value) VALUES

-- name: add_count
INSERT INTO jobyard_job_counts (minute, queue, state, shard, amount)
VALUES (:minute, :queue, :state, :shard, :amount)
ON DUPLICATE KEY UPDATE amount = amount + VALUES(amount);

-- name: put_entries
-- The rows follow, and then `on_duplicate_entry`.
INSERT INTO jobyard_entries (kind, name, part, value, expires_at, due_at) VALUES

-- name: on_duplicate_entry
ON DUPLICATE KEY UPDATE
    value = VALUES(value), expires_at = VALUES(expires_at), due_at = VALUES(due_at);

-- name: entries_for_update
SELECT entry.name, value, expires_at FROM (SELECT :names AS name) AS wanted
STRAIGHT_JOIN jobyard_entries AS entry FORCE INDEX (PRIMARY)
WHERE entry.kind = :kind AND entry.name = wanted.name AND entry.part = '' FOR UPDATE;

-- name: delete_parts
DELETE entry FROM (SELECT :parts AS name) AS wanted
STRAIGHT_JOIN jobyard_entries AS entry FORCE INDEX (PRIMARY)
WHERE entry.kind = :kind AND entry.name = :name AND entry.part = wanted.name;

-- name: delete_entries
-- The join finds each by key. Given a list, the server may scan and lock all of the kind.
DELETE entry FROM (SELECT :names AS name) AS wanted
STRAIGHT_JOIN jobyard_entries AS entry FORCE INDEX (PRIMARY)
WHERE entry.kind = :kind AND entry.name = wanted.name;

-- name: lock_expired_entries
SELECT kind, name, part FROM jobyard_entries FORCE INDEX (stale) WHERE expires_at <= :now
ORDER BY expires_at LIMIT :limit FOR UPDATE SKIP LOCKED;

-- Queries

-- name: find_by_state
SELECT seq, args_size + COALESCE(LENGTH(result), LENGTH(errors), 0) FROM jobyard_jobs FORCE INDEX (by_state)
WHERE state IN (:states) AND queue = :queue AND is_grouped = :is_grouped AND pool = :pool
    AND priority_rank = 0 - :priority
    AND seq > :above AND seq < :below AND created_at >= :since AND created_at < :until
    AND (task = :task OR :task IS NULL) AND (group_name = :group OR :group IS NULL)
    AND (schedule = :schedule OR :schedule IS NULL)
ORDER BY seq DESC LIMIT :limit;

-- The next two hop through by_state, without reading the jobs between. GROUP BY does that only
-- while the statistics are fresh, and a subquery cannot seek to a bound from its outer query.
--
-- A join can seek to a bound from its first table, which EXPLAIN shows as "Range checked for each
-- record". It gives rows in the order of the index, where an ORDER BY would read and sort them all.
-- The test of `created_at`, which the index lacks, leaves the server no other way to read them.

-- name: ready_queues
WITH RECURSIVE firsts (seq, queue) AS (
    (SELECT seq, queue FROM jobyard_jobs FORCE INDEX (by_state) WHERE state = 'ready'
        ORDER BY queue LIMIT 1)
    UNION ALL
    SELECT job.seq, job.queue FROM firsts STRAIGHT_JOIN jobyard_jobs AS job FORCE INDEX (PRIMARY)
    WHERE job.state = 'ready' AND job.seq = (
        SELECT later.seq FROM jobyard_jobs AS here FORCE INDEX (PRIMARY)
        STRAIGHT_JOIN jobyard_jobs AS later FORCE INDEX (by_state)
        WHERE here.seq = firsts.seq AND later.created_at >= 0
            AND (later.state > here.state OR later.state = here.state AND later.queue > here.queue)
        LIMIT 1
    )
)
SELECT queue FROM firsts;

-- name: priorities
WITH RECURSIVE firsts (seq, queue, is_grouped, pool, priority, due_at) AS (
    SELECT seq, queue, is_grouped, pool, priority, due_at FROM jobyard_jobs FORCE INDEX (PRIMARY)
    WHERE seq = (
        SELECT seq FROM jobyard_jobs FORCE INDEX (by_state)
        WHERE state = :state AND (queue = :queue OR :queue IS NULL)
        ORDER BY queue, is_grouped, pool, priority_rank, seq LIMIT 1
    )
    UNION ALL
    SELECT job.seq, job.queue, job.is_grouped, job.pool, job.priority, job.due_at
    FROM firsts STRAIGHT_JOIN jobyard_jobs AS job FORCE INDEX (PRIMARY)
    WHERE job.state = :state AND (job.queue = :queue OR :queue IS NULL) AND job.seq = (
        SELECT later.seq FROM jobyard_jobs AS here FORCE INDEX (PRIMARY)
        STRAIGHT_JOIN jobyard_jobs AS later FORCE INDEX (by_state)
        WHERE here.seq = firsts.seq AND later.created_at >= 0
            AND (later.state > here.state OR later.state = here.state
            AND (later.queue > here.queue OR later.queue = here.queue
            AND (later.is_grouped > here.is_grouped OR later.is_grouped = here.is_grouped
            AND (later.pool > here.pool OR later.pool = here.pool
            AND later.priority_rank > here.priority_rank))))
        LIMIT 1
    )
)
SELECT queue, is_grouped, pool, priority, CASE WHEN is_grouped AND :state = 'ready' THEN (
    SELECT grouped_ready_at FROM jobyard_jobs FORCE INDEX (by_grouped_ready)
    WHERE grouped_ready_queue = firsts.queue AND pool = firsts.pool
        AND priority_rank = -firsts.priority
    ORDER BY /*!80000 grouped_ready_queue, pool, priority_rank, */ grouped_ready_at LIMIT 1
) ELSE due_at END
FROM firsts;

-- In a caller's transaction

-- name: identity
SELECT HEX(CONCAT_WS(' ', @@hostname, @@port, @@server_id, HEX(@@datadir), HEX(DATABASE()))),
    TIMESTAMPDIFF(MICROSECOND, '1970-01-01', UTC_TIMESTAMP(6)),
    @@autocommit, @@max_allowed_packet - 1024;

-- name: find_collisions
-- Only a locking read sees past the snapshot. It leaves out the holder that a successor follows,
-- which must be able to end.
(SELECT 'id', id, stop_request FROM jobyard_jobs FORCE INDEX (by_id)
    WHERE id IN (:ids) LOCK IN SHARE MODE)
UNION ALL
(SELECT COALESCE(stop_request, 'key'), unique_key, id
FROM jobyard_jobs FORCE INDEX (by_unique_key)
    WHERE held_key IN (:keys) AND key_rank = 0 OR held_key IN (:successor_keys) AND key_rank = 1
    LOCK IN SHARE MODE);

-- name: inserted_ids
SELECT id FROM jobyard_jobs FORCE INDEX (by_id) WHERE id IN (:ids) AND created_at = :now;

-- Migrations

-- name: server
SELECT VERSION(), @@log_bin AND @@binlog_format = 'STATEMENT', DATABASE();
