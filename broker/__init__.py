"""The code that all of vramq shares: the models, the fit rule, the settings and the store."""
