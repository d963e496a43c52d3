"""A seeded campaign of faults against real workers, and the proof that no job came to harm.

campaign    runs it: starts the processes, deals the faults, waits for the last job
tasks       the app that workers run
freezing    lets a worker freeze itself while it holds locks
producer    a process that enqueues every kind of job
workers     the worker processes, each behind a proxy of its own
faults      what is done to them and to the store
ledger      what producers, tasks and faults write down, outside the store
checker     holds the ledger against the store
sabotage    the app with a safeguard broken, to show that the checker can fail
"""
