"""What people configure: the options of a job, the settings, and the parsers of their values."""
