"""The code that runs on each GPU host: its agent, its Celery workers and the jobs' supervisors."""
