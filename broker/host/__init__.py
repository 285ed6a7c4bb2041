"""Access to this machine: its state folder, disk, accounts and limits. It knows no queue."""
