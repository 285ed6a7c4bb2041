"""One host: its agent, a Celery worker per GPU, and the supervisors that run the jobs."""
