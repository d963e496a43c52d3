#!/usr/bin/env bash
# Installs the Compose client, without an engine. The tests use it to validate compose.yaml.
set -euo pipefail
cd "$(dirname "$0")/../.."

command -v docker-compose >/dev/null || .ci/apt-install --no-install-recommends docker-compose
