"""The subcommands of `vramq`."""
