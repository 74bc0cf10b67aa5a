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

"$venv/bin/pip" install -q -c "$pins" "$source"
if [ "$kind" != cpu ]; then
    # The two packages overwrite each other. The extras are the CUDA and cuDNN that it is built for.
    "$venv/bin/pip" uninstall -q -y onnxruntime
    "$venv/bin/pip" install -q -c "$pins" -c "$source/deploy/cuda-constraints.txt" \
        'onnxruntime-gpu[cuda,cudnn]'
fi
