"""The Python client, and the parts of it that the commands share."""
