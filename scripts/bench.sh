#!/usr/bin/env bash
# Builds the package and runs its benchmark. Arguments go to `python -m torch_mmaops bench`.
set -euo pipefail
source "$(dirname "$0")/venv.sh" ""
python -m torch_mmaops bench "$@"
