#!/usr/bin/env bash
# Install the checkout in ~/brainmgf on a cloud node, with the same Python and pins as every other.
set -euo pipefail

uv=~/.local/bin/uv
[ -x "$uv" ] || curl -LsSf https://astral.sh/uv/0.14.1/install.sh | sh
[ -d ~/venv ] || "$uv" venv --python 3.14.11 ~/venv
"$uv" pip install --python ~/venv --compile-bytecode --reinstall-package brainmgf \
    --constraint ~/brainmgf/constraints.txt "$HOME/brainmgf[cluster]"

# shellcheck disable=SC2016 # expanded by the shells that read it
settings='export PATH="$HOME/venv/bin:$PATH" RAY_AUTH_MODE=token RAY_USAGE_STATS_ENABLED=0 RAY_USAGE_STATS_REPORT_URL=disabled://'
grep -qsxF "$settings" ~/.bashrc || echo "$settings" >>~/.bashrc
