#!/bin/sh
# Installs the requirements beside it. Pip's settings come as secrets, so no layer holds them.
set -eu
[ -s /run/secrets/pip_config ] && export PIP_CONFIG_FILE=/run/secrets/pip_config
[ -s /run/secrets/pip_cert ] && export PIP_CERT=/run/secrets/pip_cert
cd "$(dirname "$0")"

if [ ! -d /opt/logitree ]; then
    python3 -m venv /opt/logitree
    ln -s /opt/logitree/lib/python*/site-packages /opt/logitree/
fi
if [ -s requirements.txt ]; then
    /opt/logitree/bin/pip install --no-cache-dir -c constraints.txt -r requirements.txt
fi
