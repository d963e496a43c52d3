"""The limits that the campaign sets and the checker holds the store to."""

from jobyard import Limits

METERED = "metered"
LIMITS = Limits(rate=40, per=1, concurrency=8)
TENANTS = "tenants"
TENANT_LIMITS = Limits(group_rate=3, group_per=0.5)
ONCE = "once"
"""How the names of the tasks that have rerun=False begin."""
TICKS = "ticks"
TICK = 1
SAGA = "saga"
"""How the names of the tasks that use steps begin."""
SINCE = "since"
"""How the names of tasks begin that a deploy adds. Its number follows."""
SIGNALS = ("yes", "no")
QUEUES = ("default", "other", METERED, TENANTS, TICKS)
