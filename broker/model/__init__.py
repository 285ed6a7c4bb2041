"""The values that vramq stores and plans with, and the pure rules about them. It does no I/O."""
