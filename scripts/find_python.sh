#!/bin/sh
# Prints the path of a Python of 3.12 or later, which JAX's GPU builds need. Installs one under $1 as a last resort.
for python in python3.12 "${PYENV_ROOT:-$HOME/.pyenv}"/versions/3.12*/bin/python python3 python3.13 "$1/bin/python"; do
    "$python" -c 'import sys, ensurepip; assert sys.version_info >= (3, 12); print(sys.executable)' 2>/dev/null && exit
done
for tool in micromamba mamba conda; do
    if command -v $tool >/dev/null && $tool create -q -y -p "$1" -c conda-forge python=3.12 >&2; then
        echo "$1/bin/python" && exit
    fi
done
if python3 -m venv "$1" && "$1/bin/pip" install -q uv >&2 && "$1/bin/uv" python install --no-bin 3.12 >&2; then
    "$1/bin/uv" python find 3.12 && exit
fi
echo "Found no Python 3.12, and could not install one. Install it, and try again." >&2
exit 1
