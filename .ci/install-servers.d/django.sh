#!/usr/bin/env bash
# Django 6, which has `django.tasks`, needs Python 3.12. This gives it a virtualenv of its own.
set -euo pipefail
cd "$(dirname "$0")/../.."

venv=$PWD/.servers/django
[ ! -e "$venv/installed" ] || [ pyproject.toml -nt "$venv/installed" ] || exit 0

new_python() {
    local candidates=(python3 python3.12 python3.13) conda=$PWD/.servers/python
    if command -v pyenv >/dev/null; then
        candidates+=("$(pyenv root)"/versions/3.1[23]*/bin/python)
    fi
    for candidate in "${candidates[@]}" "$conda/bin/python"; do
        if "$candidate" -c 'import sys; sys.exit(sys.version_info < (3, 12))' 2>/dev/null; then
            echo "$candidate"
            return
        fi
    done
    if ! command -v micromamba >/dev/null; then
        echo "The Django 6 tests need Python 3.12 or newer, or micromamba to fetch it." >&2
        return 1
    fi
    micromamba create --yes --quiet --prefix "$conda" --channel conda-forge python=3.12 >&2
    echo "$conda/bin/python"
}

if [ ! -e "$venv/installed" ]; then
    python=$(new_python)
    "$python" -m venv --clear "$venv"
fi
"$venv/bin/python" -m pip install --quiet --no-compile 'django>=6,<7' --editable '.[postgres,mysql]'
touch "$venv/installed"
