#!/usr/bin/env bash
# Checks this working tree against the first release. docs/reference/compatibility.md has the details.
set -euo pipefail

cd "$(dirname "$0")/../../.."
here=python/tests/first_release
trees=$PWD/target/first-release
python=${PYTHON:-${XDG_CACHE_HOME:-$HOME/.cache}/tensorlend/python/newest/bin/python}

$here/build.sh first
$here/build.sh current

export PYTHONPATH=$trees/current/python
pytest=(ci/as-user.sh "$python" -m pytest -q)
"${pytest[@]}" $here/check_peers.py $here/check_programs.py

# The first release's own tests run its examples and the code in its pages, and know its API.
"${pytest[@]}" "$trees"/first/python/tests/test_{programs,checkpoints,devices,surface}.py \
    -k "(example and not docstring) or two_nodes or several_workers or was_released"
