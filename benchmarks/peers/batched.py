"""transformers as a careful user of lm-eval would run it, with the batches made ahead."""

from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from transformers import AutoModelForCausalLM

from benchmarks.peers.packing import Pair
from benchmarks.peers.rounds import measured

_BATCH_TOKENS = 16384
_HEAD_ROWS = 2048  # Whose logits are held at once.

_Reads = list[tuple[int, int, int]]  # Position, target, and place among all the scored tokens.


class _Batch(NamedTuple):
    ids: torch.Tensor  # [inputs, length], padded on the right, where a causal model needs no mask.
    heads: list[tuple[torch.Tensor, torch.Tensor]]  # Scored cells of `ids`, and [3, their reads].


@torch.no_grad()
def run(setup: dict[str, Any], calls: dict[str, list[Pair]], rounds: int) -> dict[str, Any]:
    torch.set_float32_matmul_precision("highest")
    network = AutoModelForCausalLM.from_pretrained(
        setup["model"], dtype=torch.bfloat16, attn_implementation="sdpa"
    ).to(setup["device"])
    if setup["dtype"] == "float32":  # On the device, where it is quick.
        network.float()
    results = {}
    for name, pairs in calls.items():
        inputs = _inputs(pairs)
        batches = list(_batches(inputs, network.device))
        score = partial(_score, network, batches, sum(map(len, inputs.values())))
        results[name] = measured(score, rounds) | {"computed": sum(map(len, inputs))}
    return results


def _inputs(pairs: list[Pair]) -> dict[tuple[int, ...], _Reads]:
    """Options of one token have the same input, as in lm-eval's logits cache."""
    inputs, place = defaultdict(list), 0
    for prompt, continuation in pairs:
        reads = inputs[*prompt, *continuation[:-1]]
        reads += [(len(prompt) - 1 + at, x, place + at) for at, x in enumerate(continuation)]
        place += len(continuation)
    return inputs


def _batches(inputs: dict[tuple[int, ...], _Reads], device: torch.device) -> Iterator[_Batch]:
    waiting = sorted(inputs, key=len, reverse=True)
    while waiting:
        length = len(waiting[0])
        count = max(1, _BATCH_TOKENS // length)
        taken, waiting = waiting[:count], waiting[count:]
        reads = [
            (row * length + position, target, place)
            for row, ids in enumerate(taken)
            for position, target, place in inputs[ids]
        ]
        heads = []
        for some in torch.tensor(reads).split(_HEAD_ROWS):
            cells, rows = some[:, 0].unique(return_inverse=True)
            heads.append((cells.to(device), torch.stack([rows, *some.T[1:]]).to(device)))
        padded = [[*ids, *[0] * (length - len(ids))] for ids in taken]
        yield _Batch(torch.tensor(padded, device=device), heads)


def _score(network: Any, batches: list[_Batch], tokens: int) -> list[float]:
    logprobs = torch.empty(tokens, device=network.device)
    for ids, heads in batches:
        hidden = network.model(ids, use_cache=False).last_hidden_state.flatten(0, 1)
        for cells, (rows, targets, places) in heads:
            logits = network.lm_head(hidden[cells])
            logprobs[places] = logits.log_softmax(-1, dtype=torch.float32)[rows, targets]
    return logprobs.tolist()  # The one wait for the device.
