#!/bin/sh
# Builds $MODEL into a repository, and has Triton serve that on $DEVICE or not at all.
set -eu
rm -rf /tmp/repository
logitree build "$MODEL" --device "${DEVICE:=cuda}" --precision "${PRECISION:-float32}" \
    ${BUILD_ARGS:-} --out /tmp/repository
sed -i -e "/\"cache_mb\"/s/auto/${CACHE_MB:-auto}/" -e "/\"device\"/s/auto/$DEVICE/" \
    /tmp/repository/logits/config.pbtxt
exec tritonserver --model-repository /tmp/repository ${TRITON_ARGS:-}
