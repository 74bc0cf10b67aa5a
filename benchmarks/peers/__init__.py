"""Scripts that run in the peers' environment, which has torch and their own libraries."""

import sys

# Importing OpenVINO reports to its makers, unless their module for that cannot be imported.
sys.modules["openvino_telemetry"] = None
