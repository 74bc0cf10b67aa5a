"""Every kernel compiles for every generation, fits its shared memory, spills no register in its
inner loop, and a token's sums have one order in all its tiles. No GPU is needed for that."""

import json
import subprocess
import sys
from collections import defaultdict

import pytest

from tests.support import servers

pytestmark = [pytest.mark.compiled, pytest.mark.timeout(900)]

SHARED_KIB = {80: 163, 86: 99, 89: 99, 90: 227, 100: 227, 120: 99}  # That one program may have.
KERNELS = {"move", "product", "place", "attend", "pick", "reduce", "summarise", "choose", "look"}
KERNELS |= {"merge", "route", "count", "group", "join", "convolve", "recur", "reduce_both"}


@pytest.mark.parametrize("capability", SHARED_KIB)
def test_each_entry_of_the_tiles_table(capability):
    command = [sys.executable, "-m", "tests.support.compiled", str(capability)]
    lines = subprocess.check_output(command, cwd=servers.ROOT, text=True).splitlines()
    kernels = list(map(json.loads, lines))
    assert {x["kernel"] for x in kernels} == KERNELS
    assert [x for x in kernels if x["shared_bytes"] > SHARED_KIB[capability] << 10] == []
    # No tile was found for one case, which docs/gpu.md names: its keys alone fill the registers.
    known = [
        x
        for x in kernels
        if x["moved"] and {"SIZE": 512, "SPLIT": 1}.items() <= x["constants"].items()
    ]
    assert [x for x in kernels if x["spills"] and x not in known] == []
    for kernel in (x for x in kernels if x["kernel"] in ("product", "attend", "reduce", "look")):
        assert kernel["multiplies"], "it uses the tensor cores, in a loop that was found"

    orders = defaultdict(set)  # Of the kernels that one token may meet in two passes.
    for x in (x for x in kernels if x["kernel"] in ("attend", "reduce") and not x["moved"]):
        assert x["sums"]
        orders[*map(x["constants"].get, ("SIZE", "SPLIT", "TERMS"))].add(tuple(x["sums"]))
    assert [each for each in orders.values() if len(each) > 1] == []
