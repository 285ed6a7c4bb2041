"""The planner, which does no I/O, and the Celery beat process that runs it against the store."""
