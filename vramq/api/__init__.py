"""The HTTP API: the service, on a Unix socket and over TLS."""
