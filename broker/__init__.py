"""What every part of vramq shares: the models, the fit rule, the settings and the Redis store."""
