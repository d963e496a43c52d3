"""The supervisor, which owns leases and deadlines, and the runners, which run task code."""
