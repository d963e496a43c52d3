"""The rules of a job's life, written once for every database that has transactions.

database       what such a database provides
transitions    each operation of the contract, as one transaction or a few
unit_of_work   the rows that a transaction has loaded and changed
rows           a new job's row
adding         looking up what admission needs, and inserting
lifecycle      how one job starts, leaves a worker, ends, and is cancelled or retried
groups         which job of a group gets the next slot
flows          how a flow starts, cancels and retries its members
claiming       which ready jobs a claim gets: its `shares` of queues, the `turns` within a queue,
               and the `lines` of groups
throttling     the rates, holds and pauses of groups
successors     passing a unique key on
records        a job's operations and its mailbox
steps          recording operations, and giving signals
capacities     how many jobs a queue with a capacity holds
control        cancelling, retrying and removing a batch of jobs
pruning        deleting finished jobs
entries        settings, schedules, workers and counters
listing        which index a page of jobs reads
transfer       reading and restoring a whole namespace
store          putting a `Store` together

Redis runs the same rules under the same names, from redis/lua/lib.
"""
