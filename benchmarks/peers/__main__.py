"""Serves one script of this folder: each line of JSON calls a function, and a line answers it."""

import json
import os
import sys
from importlib import import_module

answers = os.fdopen(os.dup(1), "w")
os.dup2(2, 1)  # The libraries print.
script = import_module(f"benchmarks.peers.{sys.argv[1]}")
for line in sys.stdin:
    function, arguments = json.loads(line)
    print(json.dumps(getattr(script, function)(**arguments)), file=answers, flush=True)
