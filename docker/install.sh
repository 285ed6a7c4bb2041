#!/bin/sh
# Installs vramq in the image. It gets an environment of its own, since a system's Python refuses
# pip (PEP 668), and since the versions that the base has chosen for the jobs must stay.
set -eu

has() { python3 -c "import $1" 2>/dev/null; }

if ! has pip && ! has ensurepip && command -v apt-get >/dev/null; then
    apt-get update
    DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends python3-venv
    apt-get clean
fi
if ! has 'sys; sys.exit(sys.version_info < (3, 10))' || ! { has pip || has ensurepip; }; then
    echo "BASE has no python3 of version 3.10 or later with pip. Choose an image that has." >&2
    exit 1
fi

# Without python3-venv, Debian's Python cannot put pip into an environment. So pip is borrowed,
# through a link that keeps its neighbours out of sight.
scratch=$(mktemp -d)
lender=python3
if ! has pip; then
    python3 -m venv "$scratch/lender"
    lender=$scratch/lender/bin/python
fi
ln -s "$("$lender" -c 'import pip; print(pip.__path__[0])')" "$scratch/pip"

venv=/opt/vramq/venv
python3 -m venv --without-pip $venv
# A base's constraints, such as those in NVIDIA's images, are meant for its own packages.
PYTHONPATH=$scratch PIP_CONSTRAINT=/dev/null \
    $venv/bin/python -m pip install --no-cache-dir /opt/vramq/source
rm -r "$scratch"

# Jobs can import vramq too. A .pth file in the last of the base's folders of packages puts vramq's
# dependencies after all of the base's own.
theirs=$(python3 -c 'import site; print(site.getsitepackages()[-1])')
mkdir -p "$theirs" /usr/local/bin
$venv/bin/python -c 'import site; print(site.getsitepackages()[0])' > "$theirs/vramq.pth"

ln -sf $venv/bin/vramq $venv/bin/submit /usr/local/bin
install -m 755 /opt/vramq/source/docker/entrypoint.sh /opt/vramq/entrypoint
mkdir -p /var/lib/vramq
chmod 1777 /var/lib/vramq
