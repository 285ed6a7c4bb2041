"""The Celery workers: one process for each card, which starts its jobs and records their ends."""
