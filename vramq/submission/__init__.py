"""Turns what a user submits into requests, on the caller's machine: commands, files, sweeps."""
