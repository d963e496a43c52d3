"""The pages, and what their forms do. Each view takes a `Visit` and may block."""
