"""Slurm's commands, translated to and from the service. No other package knows Slurm's words."""
