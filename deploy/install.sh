#!/bin/sh
# The image's install steps, which also run without Docker: install.sh cpu|gpu|triton VENV
set -eu
kind=$1 venv=$2
source=$(cd "$(dirname "$0")/.." && pwd)

"${PYTHON:-python3}" -m venv "$venv"
pins=$venv/constraints.txt
case $kind in
cpu | gpu) cp "$source/constraints.txt" "$pins" ;;
triton) sed 's/^numpy==.*/numpy==1.26.4/' "$source/constraints.txt" >"$pins" ;; # As its backend needs.
*) echo "install.sh: the kind must be cpu, gpu or triton, not '$kind'" >&2 && exit 2 ;;
esac

if [ "$kind" = cpu ]; then
    "$venv/bin/pip" install -q -c "$pins" "$source"
else
    "$venv/bin/pip" install -q -c "$pins" -c "$source/deploy/cuda-constraints.txt" "${source}[gpu]"
    # ONNX Runtime's two packages overwrite each other, so the GPU's must come last.
    "$venv/bin/pip" install -q -c "$pins" --force-reinstall --no-deps onnxruntime-gpu
fi
