"""The Store contract, written once for every database that has transactions.

`store` runs each operation as a transaction over `tables.Tables`, the few reads and writes that
a database must provide. The rules are in `lifecycle`, `flows`, `claiming` and `rows`.
"""
