#!/usr/bin/env bash
# scripts/test-torch-version.sh VERSION [pytest arguments]
# Builds against a CPU build of torch VERSION (such as 2.11.0) in a temporary environment, and runs
# the tests that depend most on torch. The build is pip's VERSION+cpu if its configured indexes have
# one, or else conda-forge's, through micromamba. With neither, it exits with 77.
set -euo pipefail
version=${1:?usage: scripts/test-torch-version.sh VERSION [pytest arguments]}
if [[ ! $version =~ ^[0-9]+\.[0-9]+\.[0-9]+$ ]]; then
  echo "VERSION must be a full release number such as 2.11.0, got '$version'" >&2
  exit 2
fi
repository=$(realpath "$(dirname "$0")/..")
work_directory=$(mktemp -d)
trap 'rm -rf "$work_directory"' EXIT
cd "$work_directory"
unset PYTHONPATH
export PIP_ROOT_USER_ACTION=ignore

# Both specifications exclude the CUDA builds, whose dependencies take several gigabytes.
conda_create=(micromamba create --quiet --yes --prefix "$PWD/conda" -c conda-forge)
conda_create+=("pytorch=$version=cpu*" pip)
python3 -m venv venv
if venv/bin/pip download --quiet --no-deps --dest wheels "torch==$version+cpu" >search.log 2>&1; then
  export PATH=$PWD/venv/bin:$PATH
  pip install --quiet --no-compile wheels/*.whl
elif "${conda_create[@]}" --dry-run >>search.log 2>&1; then
  "${conda_create[@]}"
  export PATH=$PWD/conda/bin:$PATH
else
  echo "NOT TESTED: torch $version, of which neither pip nor micromamba finds a CPU build" >&2
  exit 77
fi

# A copy of the working tree, so that the build leaves the repository's own extension as it is.
mkdir source
git -C "$repository" ls-files -z --cached --others --exclude-standard |
  tar --directory "$repository" --null --files-from - --ignore-failed-read --create |
  tar --directory source --extract
install=(python -m pip install --quiet --no-compile "torch==$version")
"${install[@]}" numpy 'setuptools>=77' 'pybind11>=3' 'cmake>=3.24' ninja
"${install[@]}" --no-build-isolation './source[transformers]' \
  pytest pytest-xdist hypothesis expecttest peft compressed-tensors

python -c 'import sys, torch; print("torch", torch.__version__, "on Python", sys.version.split()[0])'
# One emulated GPU is enough here: torch sees no difference between them.
tests=(api integrations models gpu/test_models.py)
OMP_WAIT_POLICY=PASSIVE pytest --quiet --numprocesses auto --maxprocesses 8 --dist loadfile \
  -k "not gfx" "${tests[@]/#/$repository/tests/}" "${@:2}"
