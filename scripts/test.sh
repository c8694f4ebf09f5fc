#!/usr/bin/env bash
# Builds the package and runs its tests. Arguments go to pytest.
set -euo pipefail
source "$(dirname "$0")/venv.sh" test
# The workers outnumber the cores once torch starts threads in each, so none may spin.
OMP_WAIT_POLICY=PASSIVE pytest --quiet --numprocesses auto --maxprocesses 8 --dist loadfile "$@"
