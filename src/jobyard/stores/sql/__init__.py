"""The SQL store: `tables` holds the statements, and each dialect its schema and connections."""
