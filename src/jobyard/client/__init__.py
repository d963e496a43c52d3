"""Tasks, enqueueing, and handles on jobs, queues and counters."""
