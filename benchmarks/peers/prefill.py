"""vLLM, in whichever of two ways is the faster for a workload. It has never run to its end."""

import os
from functools import partial
from typing import Any

from benchmarks.peers.packing import Pair
from benchmarks.peers.rounds import measured

_MOST_STEPS = 4  # With more scored tokens, a request for each is sure to lose.


def run(setup: dict[str, Any], calls: dict[str, list[Pair]], rounds: int) -> dict[str, Any]:
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"  # Its engine must end with this process.
    os.environ["VLLM_NO_USAGE_STATS"] = "1"
    os.environ["VLLM_HOST_IP"] = "127.0.0.1"  # Or it would look for a route to the outside.
    os.environ["VLLM_USE_FLASHINFER_SAMPLER"] = "0"  # That is an extra, and nothing is sampled.
    if index := setup["device"].partition(":")[2]:
        os.environ["CUDA_VISIBLE_DEVICES"] = index
    from vllm import LLM, SamplingParams

    engine = LLM(
        setup["model"],
        dtype=setup["dtype"],
        max_model_len=setup["context"],
        enable_prefix_caching=True,
        skip_tokenizer_init=True,
        gpu_memory_utilization=0.7,  # It sets no room aside for the prompts' logits.
    )
    one_token = partial(SamplingParams, max_tokens=1, temperature=0, detokenize=False)

    def generate(prompts: list[Any], options: Any) -> list[Any]:
        engine.reset_prefix_cache()
        requests = [{"prompt_token_ids": list(ids)} for ids in prompts]
        return engine.generate(requests, options, use_tqdm=False)

    def by_prompt(pairs: list[Pair]) -> list[float]:
        """As lm-eval asks. It then uses no prefix cache, and makes every token's logits."""
        outputs = generate([prompt + rest for prompt, rest in pairs], one_token(prompt_logprobs=0))
        return [
            output.prompt_logprobs[at][token].logprob
            for output, (prompt, continuation) in zip(outputs, pairs, strict=True)
            for at, token in enumerate(continuation, len(prompt))
        ]

    def by_token(pairs: list[Pair]) -> list[float]:
        """A request for each distinct prefix, with the ids that follow it."""
        steps = [((*x, *rest[:at]), token) for x, rest in pairs for at, token in enumerate(rest)]
        wanted: dict[tuple[int, ...], set[int]] = {}
        for prefix, token in steps:
            wanted.setdefault(prefix, set()).add(token)
        options = [one_token(logprobs=len(x), logprob_token_ids=[*x]) for x in wanted.values()]
        outputs = dict(zip(wanted, generate([*wanted], options), strict=True))
        return [outputs[prefix].outputs[0].logprobs[0][token].logprob for prefix, token in steps]

    def fastest(pairs: list[Pair]) -> dict[str, Any]:
        is_short = max(len(continuation) for _, continuation in pairs) <= _MOST_STEPS
        ways = [by_prompt, by_token] if is_short else [by_prompt]
        return min((measured(partial(x, pairs), rounds) for x in ways), key=lambda x: x["seconds"])

    return {name: fastest(pairs) for name, pairs in calls.items()}
