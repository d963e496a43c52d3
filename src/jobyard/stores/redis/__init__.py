"""The Redis store. Each operation is one bounded script from lua/; a claim then reads `args`.

Every name starts with `jobyard:{NAMESPACE}:`, which keeps a namespace in one slot of a cluster.
Nothing has a time to live, so a `volatile-*` eviction policy finds nothing to evict.

A job is a field in each of a few hashes, under its seq, so that one command reads or writes a
whole batch:

    seqs         id -> seq
    identities   seq -> created_at in 16 digits, then the id
    jobs         seq -> the row that rules read and change; see lua/lib/rows.lua
    args, results, errors, follow_ups       seq -> text, where there is any that is not in the row

Indexes are sorted sets of seqs, scored by the seq unless another score is given. They follow from
the rows; see lua/lib/indexes.lua. Q is a queue. A lane L is a priority, followed by `:serial`
or `:shared` if the jobs' pool is known.

    STATE:Q      scheduled, blocked, completed, failed and cancelled jobs
    running:Q    by the end of the lease
    ready:Q:L    ready jobs with no group
    ready:Q:grouped, turn:Q:L        ready grouped jobs: all of them, and by when they got a slot
    group:Q:G    the holders of the group's slots below zero, then its line by `due_at`
    wide:Q       jobs in a group's line whose limit is above 1
    throttled:Q, throttled:Q:G       jobs that their groups' limits hold back
    wake, wake:Q, expiry, by_prune   by when the sweep must act; jobs that ended together share
                                     one comma-separated member of by_prune
    members:ID, label:LABEL, task:TASK, in_group:G, schedule:NAME

Directories are sorted sets that name the indexes which are not empty: queues:STATE, lanes:Q (of
ready:Q:*), turns:Q and groups:Q. The rest:

    meta           the schema's version, and the last seq
    unique         unique key -> the id that holds it
    successors     unique key -> the id that waits for the holder's ending
    entries:KIND   name -> value; see stores/entries.py. One that expires is named in stale:KIND
    entries:KIND:Q group -> value. One that expires is named in stale:groups, as KIND:Q:G
    group_queues   a sorted set of the queues whose groups have had entries
    schedule_names, due              sorted sets: all schedules, and added ones by their next tick
    records:SEQ    KIND:NUMBER:NAME -> a record that the job owns; see lua/lib/records.lua
    mailbox:SEQ    a sorted set of its unread signals, by topic and number
    counter:K, history:MINUTE        hashes, each named in stale by when to delete it
    ids, rows, prune, schedules, workers, queues:configured
                   markers that stop release 0.1; see lua/migrations/0002_keys.lua
"""

from jobyard.model.records import Retention
from jobyard.stores.contract import ExternalTransactions, Store
from jobyard.stores.metadata import Metadata
from jobyard.stores.redis.client import ScriptClient
from jobyard.stores.redis.entries import RedisEntries
from jobyard.stores.redis.notifier import RedisNotifier
from jobyard.stores.redis.queries import RedisQueries
from jobyard.stores.redis.scripts import WAKE_CHANNEL
from jobyard.stores.redis.transfer import RedisTransfer
from jobyard.stores.redis.transitions import RedisTransitions
from jobyard.stores.task_stats import TaskHistory


def open_store(url: str, namespace: str, retention: Retention) -> Store:
    client = ScriptClient(url, namespace, retention)
    entries = RedisEntries(client)
    return Store(
        location=client.location,
        namespace=namespace,
        transitions=RedisTransitions(client),
        queries=RedisQueries(client),
        metadata=Metadata(entries, retention),
        task_history=TaskHistory(entries),
        admin=client,
        transfer=RedisTransfer(client),
        notifier=RedisNotifier(client.locator, client.prefix + WAKE_CHANNEL),
        external=ExternalTransactions(client.location),
    )
