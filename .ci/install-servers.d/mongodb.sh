#!/usr/bin/env bash
# Installs MongoDB from conda-forge, with micromamba, where tests/support/backends/mongodb.py looks.
# Arm gets the x86-64 build, which the tests run under QEMU.
set -euo pipefail
cd "$(dirname "$0")/../.."

prefix=${XDG_CACHE_HOME:-$HOME/.cache}/jobyard/mongodb

command -v mongod >/dev/null && exit 0

[ "$(uname -m)" = x86_64 ] || .ci/apt-install --no-install-recommends qemu-user libc6-amd64-cross

if [ ! -x "$prefix/bin/mongod" ]; then
    if ! command -v micromamba >/dev/null; then
        echo "Debian has no MongoDB: put mongod or micromamba on PATH, and run this again" >&2
        exit 1
    fi
    CONDA_OVERRIDE_GLIBC=2.36 micromamba create --yes --quiet --prefix "$prefix" \
        --platform linux-64 --override-channels --channel conda-forge mongodb=7.0
fi
