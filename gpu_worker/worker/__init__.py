"""The Celery workers, one for each card and one for CPU-only jobs. They start and monitor jobs."""
