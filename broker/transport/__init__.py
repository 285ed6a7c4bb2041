"""How messages travel apart from the store: through Celery, and to the HTTP API."""
