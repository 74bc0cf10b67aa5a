"""A real server on each kind of GPU, against one on the CPU."""

import gc
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import numpy as np
import pytest

from logitree import Client, Span
from tests.gpu.models import TOLERANCES
from tests.support import servers
from tests.support.checkpoints import CONTEXT
from tests.support.engine import random_pairs

TOLERANCE = TOLERANCES["float16"]
DEVICES = [
    pytest.param("webgpu", marks=pytest.mark.webgpu),
    pytest.param("cuda", marks=pytest.mark.gpu),
]


class Servers:
    def __init__(self, stack, folder, device):
        flags = "--device", device, "--precision=float16", "--cache-mb=1"
        self.on_gpu = stack.enter_context(servers.embedded(folder, *flags))
        on_cpu = stack.enter_context(servers.embedded(folder, "--device=cpu"))
        self.gpu, self.cpu = (stack.enter_context(Client(x.url())) for x in (self.on_gpu, on_cpu))

    def check(self, pairs):
        """Tells how many tokens the GPU computed."""
        return self.send([{"prompt_ids": ids, "continuation_ids": rest} for ids, rest in pairs])

    def send(self, requests):
        ours, theirs = (client.score_batch(requests) for client in (self.gpu, self.cpu))
        for our, their in zip(ours.results, theirs.results, strict=True):
            assert our.logprobs == pytest.approx(their.logprobs, abs=TOLERANCE)
        return ours.stats.tokens_computed


@pytest.fixture(scope="module", params=DEVICES)
def kind(request):
    return request.param


@pytest.fixture(scope="module")
def both(kind, models):
    with ExitStack() as stack:
        yield Servers(stack, models["rotary"], kind)


def test_no_kernel_gives_way(both, kind):
    assert f"Running on {kind}:0" in both.on_gpu.output
    assert "standard body" not in both.on_gpu.output


def test_alone_batched_warm_and_after_eviction(both):
    random = np.random.default_rng(0)
    [alone], batch = random_pairs(random, 1), random_pairs(random, 12, longest=CONTEXT)
    cold = both.check([alone])
    assert both.check(batch) > 0
    assert both.check([alone, *batch]) == 0
    both.check([([3], random.integers(3, 400, CONTEXT).tolist()) for _ in range(8)])
    assert both.check([alone]) >= cold - 1 > 0


def test_branches_at_any_token(both):
    trunk = list(range(100, 400))
    pairs = [(trunk[:end], [5, 6, 7]) for end in (1, 7, 16, 17, 21, 40, 255, 256, 257, 300)]
    assert both.check(pairs) <= len(trunk) + 2 * len(pairs)
    assert both.check([(trunk[:end], [5, 8, 9]) for end in (7, 21, 257)]) == 3


def test_isolated_parts_are_computed_once_wherever_they_stand(both):
    def computed(*parts):
        return both.send([{"prompt": parts, "continuation": " Paris is"}])

    first, second = ({"ids": list(range(at, at + 37)), "isolated": True} for at in (50, 200))
    assert computed({"ids": [3, 4]}, first, second, {"ids": [9]}) > 74
    assert computed({"ids": [3, 5, 6]}, second, first, {"ids": [9]}) < 10


@pytest.mark.parametrize("options", [{"temperature": 0}, {"seed": 1}, {"top_k": 5}])
def test_generation(both, options):
    """Two close logits may change places, so the CPU scores what the GPU chose."""
    prompt = list(range(30, 60))
    generated = both.gpu.generate([Span(ids=prompt)], max_tokens=24, **options)
    ids, logprobs = zip(*((token.id, token.logprob) for token in generated.tokens), strict=True)
    scored = both.cpu.score([1, *prompt], ids, top_k=8)
    assert list(logprobs) == pytest.approx(scored.logprobs, abs=TOLERANCE)
    if rank := {"temperature": 1, "top_k": 5}.get(*options):
        for logprob, best in zip(scored.logprobs, scored.top_logprobs, strict=True):
            allowed = [candidate.logprob for candidate in best if candidate.id > 1]
            assert logprob > allowed[rank - 1] - 2 * TOLERANCE


@pytest.mark.parametrize("model", ["windowed", "learned"])
def test_other_kinds_of_attention(kind, models, model):
    with ExitStack() as stack:
        both, random = Servers(stack, models[model], kind), np.random.default_rng(1)
        for _ in range(2):
            both.check(random_pairs(random, 8))


def test_models_load_run_and_are_freed_beside_each_other(kind, models):
    pairs = random_pairs(np.random.default_rng(0), 4)

    def scores(device):
        with Client(model=models["rotary"], device=device, cache_mb=1) as client:
            found = [client.score(*pair).logprobs for pair in pairs]
        gc.collect()
        return np.concatenate(found)

    right = scores("cpu")
    with ThreadPoolExecutor(3) as threads:
        for found in threads.map(scores, [kind] * 6):
            assert found == pytest.approx(right, abs=TOLERANCE)
