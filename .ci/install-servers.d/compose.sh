#!/usr/bin/env bash
# Installs the Compose client, without an engine. The tests use it to validate compose.yaml.
set -euo pipefail

command -v docker-compose >/dev/null && exit 0

sudo=$([ "$(id -u)" = 0 ] || echo sudo)
$sudo apt-get update -qq
$sudo env DEBIAN_FRONTEND=noninteractive \
    apt-get install -y -qq --no-install-recommends docker-compose
