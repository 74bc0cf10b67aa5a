"""Schemathesis against a real server, on its own OpenAPI description."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.support import checkpoints, servers

# A schema cannot say which ids a model has or what its template takes, so a body that fits the
# schema may still get 400.
FLAGS = ["--checks=all", "--exclude-checks=positive_data_acceptance", "--max-examples=300"]
FLAGS += ["--output-sanitize=false"]  # Or the value of a field with "token" in its name is hidden.

with tempfile.TemporaryDirectory() as folder:
    os.environ["LOGITREE_CACHE"] = f"{folder}/cache"
    # A chat may ask for 128 answers that each fill the context, and has 10 seconds like any call.
    model = checkpoints.write_llama(Path(folder, "model"), max_position_embeddings=64)
    with servers.embedded(model) as server:
        program = Path(sys.executable).with_name("schemathesis")
        command = [program, "run", f"{server.url()}/openapi.json", *FLAGS, *sys.argv[1:]]
        sys.exit(subprocess.run(command, cwd=folder, check=False).returncode)
