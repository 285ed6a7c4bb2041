"""Replays workloads through the real planner, with no Redis."""
