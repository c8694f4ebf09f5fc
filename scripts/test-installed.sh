#!/usr/bin/env bash
# Tries the package as users get it, from another directory: a wheel built from the source
# distribution runs the benchmark and part of the tests, and an install from git runs the
# benchmark. Arguments go to pytest.
set -euo pipefail
source "$(dirname "$0")/venv.sh" test
pip install --quiet build
repository=$PWD
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
python -m build --no-isolation --outdir "$work" . >"$work/build.log" || { cat "$work/build.log"; exit 1; }
cd "$work"

# PYTHONPATH puts each install ahead of the editable one, and spares a second copy of torch.
pip install --quiet --no-deps --target git "git+file://$repository"
PYTHONPATH="$work/git" python -m torch_mmaops bench --quick

pip install --quiet --no-deps --target wheel ./*.whl
export PYTHONPATH="$work/wheel"
python -c "import torch_mmaops as m; assert m.__file__.startswith('$PYTHONPATH'), m.__file__"
python -m torch_mmaops bench --quick
# These reach the extension, the entry points and the shipped kernel sources.
OMP_WAIT_POLICY=PASSIVE pytest --quiet --numprocesses auto --maxprocesses 8 --dist loadfile \
  --import-mode=importlib "$repository"/tests/{gpu,integrations,runtime} "$@"
