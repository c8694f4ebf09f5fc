#!/usr/bin/env bash
# scripts/test-transformers-version.sh VERSION [pytest arguments]
# Runs the model tests against transformers VERSION (such as 5.0.0), in the active environment,
# which scripts/test.sh creates. That release and its dependencies go in a temporary directory.
set -euo pipefail
version=${1:?usage: scripts/test-transformers-version.sh VERSION [pytest arguments]}
cd "$(dirname "$0")/.."
target_directory=$(mktemp -d)
trap 'rm -rf "$target_directory"' EXIT

# transformers imports the environment's `kernels`, so it needs a matching release of that too.
# The extra that pins it is named hub-kernels in 5.0, and kernels in later releases.
PIP_ROOT_USER_ACTION=ignore pip install --quiet --no-compile --no-warn-conflicts \
  --target "$target_directory" "transformers[kernels,hub-kernels]==$version"
export PYTHONPATH=$target_directory${PYTHONPATH:+:$PYTHONPATH}
python -c 'import sys, transformers; assert transformers.__version__ == sys.argv[1]' "$version"

# The environment's pytest plugins belong to other releases of the shadowed packages.
OMP_WAIT_POLICY=PASSIVE PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 pytest --quiet \
  tests/models/test_{convert,gated_mlp,generation,loading,loading_arguments,quantizer,saving}.py "${@:2}"
