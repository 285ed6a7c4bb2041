"""The web dashboard: Flower, and the pages and metrics that vramq adds to it."""
