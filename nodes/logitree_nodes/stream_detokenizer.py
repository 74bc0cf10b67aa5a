"""The detokenize_stream node: one incremental detokenizer for each Triton sequence."""

from collections import deque

from logitree_nodes.runtime.node import InputError, Request, Setup, Tensors
from logitree_nodes.runtime.turns import Steps, TakingTurns
from logitree_nodes.tensors.rows import column, to_column
from logitree_nodes.text.incremental import pushed, resumed
from logitree_nodes.text.tokenizer_file import load_tokenizer, tokenizer_path

MAX_IDS = 1 << 20
"""In one sequence, since a decoder may have to hold them all."""


class StreamDetokenizer(TakingTurns):
    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self._tokenizer = load_tokenizer(tokenizer_path(setup))

    def work(self, request: Request) -> Steps[Tensors]:
        inputs, sequence = request.inputs, request.sequence
        if sequence is None:
            raise InputError("this node needs sequence_batching in its config")
        state = sequence.state
        if state and len(inputs) > 1:
            raise InputError("prompt_ids and skip_special_tokens go in a sequence's first request")
        prompt = inputs["prompt_ids"][0].tolist() if "prompt_ids" in inputs else []
        count = state.get("count", 0) + len(prompt) + inputs["ids"].size
        if count > MAX_IDS:
            raise InputError(f"a sequence takes {MAX_IDS} ids at most")
        if min(array.min(initial=0) for array in inputs.values()) < 0:
            raise InputError("an id is negative: send rows without padding")
        state["count"] = count
        (line := state.setdefault("line", deque())).append(place := object())
        try:
            while line[0] is not place:  # A sequence's requests keep their order.
                yield
            if "stream" not in state:
                [skip] = column(inputs, "skip_special_tokens", False, 1)
                state["stream"] = yield from resumed(self._tokenizer, prompt, skip=skip)
            text = yield from pushed(state["stream"], inputs["ids"][0].tolist())
        finally:
            line.remove(place)
        text += state["stream"].flush() if sequence.end else ""
        return {"text": to_column([text.encode()], object)}
