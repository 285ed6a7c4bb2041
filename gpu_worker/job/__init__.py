"""The processes that run beside a job, and that outlive every daemon."""
