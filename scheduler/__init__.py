"""The pure planner, and the beat process that runs it against the store."""
