#!/usr/bin/env bash
# Installs MongoDB from conda-forge, with micromamba, where tests/support/backends/mongodb.py looks.
# Arm gets the x86-64 build, which the tests run under QEMU.
set -euo pipefail

prefix=${XDG_CACHE_HOME:-$HOME/.cache}/jobyard/mongodb
sudo=$([ "$(id -u)" = 0 ] || echo sudo)

command -v mongod >/dev/null && exit 0

emulator=(qemu-user libc6-amd64-cross)
if [ "$(uname -m)" != x86_64 ] && ! dpkg -s "${emulator[@]}" >/dev/null 2>&1; then
    $sudo apt-get update -qq
    $sudo env DEBIAN_FRONTEND=noninteractive \
        apt-get install -y -qq --no-install-recommends "${emulator[@]}"
fi

if [ ! -x "$prefix/bin/mongod" ]; then
    if ! command -v micromamba >/dev/null; then
        echo "Debian has no MongoDB: put mongod or micromamba on PATH, and run this again" >&2
        exit 1
    fi
    CONDA_OVERRIDE_GLIBC=2.36 micromamba create --yes --quiet --prefix "$prefix" \
        --platform linux-64 --override-channels --channel conda-forge mongodb=7.0
fi
