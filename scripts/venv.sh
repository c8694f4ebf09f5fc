# Sourced by the other scripts: builds the package, with the extras in $1, into .venv and enters it.
# It needs Python 3.10 or later with venv and headers, and a C++17 compiler.
cd "$(dirname "${BASH_SOURCE[0]}")/.."
[ -e .venv/bin/pip ] || python3 -m venv .venv
source .venv/bin/activate
pip install --quiet torch==2.13.0 numpy 'setuptools>=77' 'pybind11>=3' 'cmake>=3.24' ninja
pip install --quiet --no-build-isolation torch==2.13.0 --editable ".${1:+[$1]}"
