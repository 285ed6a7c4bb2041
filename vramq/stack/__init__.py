"""The daemons behind `vramq up`: a private Redis, the scheduler, the agent and Flower."""
