"""Flower, and what vramq adds to it."""
