"""A divergence run against its targets: python -m benchmarks.divergence TEXT

It needs llama.cpp's `llama-quantize` and `llama-perplexity`, and a text of 20,000 tokens or more.
"""

import argparse
import json
import os
import re
import subprocess
import tempfile
import time
from pathlib import Path

import ml_dtypes  # noqa: F401  For the checkpoint's bfloat16.
from huggingface_hub import snapshot_download
from safetensors.numpy import load_file
from tokenizers import Tokenizer

from benchmarks.memory import forget_peak, held
from benchmarks.report import HEADER, row
from logitree import Client
from logitree_nodes.backends.cores import usable_cores
from tests.support import servers
from tests.support.llama_gguf import write_gguf

_MODEL, _WINDOW = "HuggingFaceTB/SmolLM2-135M", 512


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("--windows", type=int, default=32, help=f"of {_WINDOW} tokens")
    parser.add_argument("--quant", default="Q4_K_M")
    options = parser.parse_args()
    folder = Path(snapshot_download(_MODEL, allow_patterns=["*.json", "*.safetensors"]))
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    ids = tokenizer.encode(options.text.read_text()).ids[: options.windows * _WINDOW + 1]
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["LOGITREE_CACHE"] = f"{scratch}/cache"
        weights = {k: v.astype("f") for k, v in load_file(folder / "model.safetensors").items()}
        a = write_gguf(folder, weights, Path(scratch, "whole.gguf"), "BF16", "smollm")
        _timed("llama-quantize", a, b := Path(scratch, "quantised.gguf"), options.quant)
        print(HEADER)
        _beside_llama_cpp(a, b, tokenizer, ids)
        _beside_scoring(a, b, tokenizer.decode(ids))


def _beside_llama_cpp(a: Path, b: Path, tokenizer: Tokenizer, ids: list[int]) -> None:
    """It scores the last 255 tokens of each window, so we get those as continuations."""
    text, pairs, logits, summary = (a.with_name(x) for x in ("x.txt", "x.jsonl", "x.bin", "x.json"))
    text.write_text(tokenizer.decode(ids))
    flags = "-f", text, "-c", _WINDOW, "-t", usable_cores(), "--kl-divergence-base", logits
    first, _ = _timed("llama-perplexity", "-m", a, *flags)
    second, said = _timed("llama-perplexity", "-m", b, *flags, "--kl-divergence")
    theirs = [re.search(rf"{x}\s*:\s*([\d.]+)", said)[1] for x in (r"Mean\s+KLD", "Same top p")]
    with pairs.open("w") as file:
        for at in range(0, len(ids) - _WINDOW, _WINDOW):
            own, cut = ids[at : at + _WINDOW], _WINDOW // 2 + 1
            prompt, rest = tokenizer.decode_batch([own[:cut], own[cut:]])
            pair = {"prompt": prompt, "continuation": rest, "boundary": "separate"}
            print(json.dumps(pair), file=file)
    flags = "--model", a, "--against", b, "--summary", summary, "--overwrite"
    for name, more in {
        "float32, with both builds": (),
        "float32": (),
        "int16, with both builds": ("--precision=int16",),
        "int16": ("--precision=int16",),
    }.items():
        ours, _ = _timed(servers.LOGITREE, "divergence", pairs, *flags, *more)
        found = {x: y["value"] for x, y in json.loads(summary.read_text())["measures"].items()}
        result = (
            f"{ours:.1f} against {first:.1f} + {second:.1f} s: {ours / (first + second):.2f}x. "
        )
        result += f"KL {found['mean_kl']:.5f} against {theirs[0]}, "
        result += f"same top {100 * found['same_top']:.2f} against {theirs[1]}%"
        row(f"Beside llama-perplexity, in {name}", result, "0.5x", ours <= (first + second) / 2)
    print(f"llama-perplexity's file of logits has {logits.stat().st_size / 1e6:.0f} MB.")


def _beside_scoring(a: Path, b: Path, text: str) -> None:
    short, options = text[: len(text) // 4], {"window": _WINDOW, "cache": False}
    with (
        servers.embedded(f"a={a}", f"b={b}", "--cache-mb=0") as server,
        Client(server.url(), model="a") as ours,
        Client(server.url(), model="b") as theirs,
    ):

        def measured(call):
            forget_peak(server)
            started = time.perf_counter()
            call()
            return time.perf_counter() - started, held(server, "VmHWM")

        def scoring():
            return measured(lambda: [x.perplexity(short, **options) for x in (ours, theirs)])

        def comparing(own):
            return measured(lambda: ours.divergence(own, against="b", **options))

        plain, both = zip(*((scoring(), comparing(short)) for _ in range(3)), strict=True)
        longer = comparing(text)
    ratio = min(both)[0] / min(plain)[0]
    row("Time, beside scoring with both models", f"{ratio:.2f}x", "1.25x", ratio <= 1.25)
    peak = max(x[1] for x in both)
    result = f"{longer[1] / 1e6:.0f} against {peak / 1e6:.0f} MB"
    row("Peak memory, for four times the text", result, "1.1x", longer[1] <= 1.1 * peak)


def _timed(*words: object) -> tuple[float, str]:
    started = time.perf_counter()
    done = subprocess.run(list(map(str, words)), capture_output=True, text=True, check=False)
    if done.returncode:
        raise SystemExit(done.stderr[-2000:])
    return time.perf_counter() - started, done.stdout + done.stderr


if __name__ == "__main__":
    main()
