#!/bin/sh
# Gives the container's user a name and a home, even if the image was built for another uid.
set -eu

uid=$(id -u)
USER=$(id -un 2>/dev/null) || USER=user$uid
if [ ! -w "${HOME:-}" ]; then
    HOME=/var/lib/vramq/user$uid
    mkdir -p -m 700 "$HOME"
fi
export HOME USER LOGNAME="$USER"

# This tells a worker that its variables are the image's, and that its jobs cannot outlive it.
if [ "$(basename "${1:-}") ${2:-}" = "vramq worker" ]; then
    export VRAMQ_OWNS_CONTAINER=1
fi
exec "$@"
