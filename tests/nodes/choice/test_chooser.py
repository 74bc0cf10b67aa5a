import numpy as np

from logitree_nodes import Request, Setup
from logitree_nodes.choice.chooser import Chooser
from logitree_nodes.runtime.node import Reply


def scored(count):
    """One request, whose last choice is the best."""
    rows = np.arange(count)[:, None]
    counts = "over_ctx", "tokens_requested", "tokens_computed", "forward_passes", "seconds"
    return Request(
        {f"row_{name}": 0 * rows for name in counts}
        | {"choices": np.full((1, count), b"a", object), "overlap": np.array([[b""]], object)}
        | {"places": rows * [0, 1, 0], "continuation_ids": rows, "continuation_lengths": rows**0}
        | dict.fromkeys(["logprobs", "sum", "top_ids", "top_logprobs"], rows - count)
    )


def test_a_large_call_gives_way_and_ends_with_its_caller(tmp_path):
    chooser, large, tiny = Chooser(Setup(tmp_path)), Reply(), Reply()
    chooser.submit(scored(65_536), large)
    chooser.submit(scored(3), tiny)
    while not tiny.done():
        chooser.step()
    assert tiny.result(0)["index"].tolist() == [[2]] and large.cancel()
    assert not chooser.step()
