"""The archive that installs vramq on a host with no network."""
