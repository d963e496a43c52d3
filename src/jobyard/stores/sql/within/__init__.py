"""Adding jobs inside a caller's transaction: `steps` says what to run, and `guests` runs it."""
