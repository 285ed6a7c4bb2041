"""The place/defer environment, for training and testing scheduling agents."""
