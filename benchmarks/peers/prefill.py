"""vLLM, asked for its prompts' log-probabilities as lm-eval asks. We have never run this file."""

import os
from functools import partial
from typing import Any

from benchmarks.peers.packing import Pair
from benchmarks.peers.rounds import measured


def run(setup: dict[str, Any], calls: dict[str, list[Pair]], rounds: int) -> dict[str, Any]:
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"  # Its engine must end with this process.
    os.environ["VLLM_NO_USAGE_STATS"] = "1"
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
    options = SamplingParams(max_tokens=1, temperature=0, prompt_logprobs=0, detokenize=False)

    def score(pairs: list[Pair]) -> list[float]:
        engine.reset_prefix_cache()
        prompts = [{"prompt_token_ids": prompt + continuation} for prompt, continuation in pairs]
        outputs = engine.generate(prompts, options, use_tqdm=False)
        return [
            output.prompt_logprobs[at][token].logprob
            for output, (prompt, continuation) in zip(outputs, pairs, strict=True)
            for at, token in enumerate(continuation, len(prompt))
        ]

    return {name: measured(partial(score, pairs), rounds) for name, pairs in calls.items()}
