"""The agent: one process on each host, which measures the cards and keeps the workers alive."""
