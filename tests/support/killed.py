"""The command, killed just before its Nth change to a folder, or with files that cannot grow.

python -m tests.support.killed FOLDER N MOST_BYTES ARGUMENTS...
"""

import os
import resource
import signal
import sys
from itertools import count

from logitree_cli.main import main

if __name__ == "__main__":
    folder, last, most_bytes, *arguments = sys.argv[1:]
    changes = count(1)

    def watch(event, details):
        is_change = event in ("os.rename", "os.remove") or (event == "open" and details[1] == "w")
        if is_change and str(details[0]).startswith(folder) and next(changes) == int(last):
            os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(watch)
    if int(most_bytes):
        resource.setrlimit(resource.RLIMIT_FSIZE, (int(most_bytes), int(most_bytes)))
    sys.exit(main(arguments))
