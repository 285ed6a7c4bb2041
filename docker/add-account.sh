#!/bin/sh
# Gives UID[:GID] an account in the image, unless the base has one. PyTorch looks its user up.
set -eu

uid=${1%%:*}
gid=${1#*:}

if ! id "$uid" >/dev/null 2>&1; then
    case $uid$gid in *[!0-9]*)
        echo "BASE has no account $uid. Give JOB_USER in numbers, like 1000:1000." >&2
        exit 1
    esac
    # The entrypoint makes the home, since it lies in a volume.
    echo "user$uid:*:$uid:$gid::/var/lib/vramq/user$uid:/bin/sh" >> /etc/passwd
    grep -q "^[^:]*:[^:]*:$gid:" /etc/group || echo "group$gid:*:$gid:" >> /etc/group
fi
