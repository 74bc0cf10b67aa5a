"""Compiles the kernels of real models' shapes for a GPU that is not here, and reads their code.

    python -m tests.support.compiled CAPABILITY [MODEL:PRECISION...]

It prints a line of JSON for each kernel, and has a process to itself, since Triton either compiles
or interprets.
"""

import json
import re
import subprocess
import sys
import tempfile
from functools import cache
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import triton

from logitree_nodes.backends.cuda import compiler, driver, lowering, weights
from logitree_nodes.backends.cuda.gpu import Gpu, Kernel
from logitree_nodes.backends.cuda.program import Tensor
from logitree_nodes.backends.cuda.rewriting import Rewriter
from logitree_nodes.backends.cuda.staging import Staging
from logitree_nodes.backends.cuda.tiles import tiles_for
from logitree_nodes.backends.cuda.two_heads import TwoHeads
from logitree_nodes.builds.build import graphs_of
from logitree_nodes.builds.recipe import Recipe
from logitree_nodes.models.checkpoint import Checkpoint, Weight
from logitree_nodes.models.families import family_of
from logitree_nodes.scoring.summary import Entries, Extras
from tests.support import interpreter

_TWO = {"num_hidden_layers": 2}
_QWEN3 = _TWO | {"vocab_size": 151936, "head_dim": 128, "tie_word_embeddings": True}
_LLAMA = _TWO | {"model_type": "llama", "vocab_size": 128256, "num_key_value_heads": 8}
CONFIGS = {  # What is left out is as the family's defaults have it.
    "qwen3-0.6b": _QWEN3
    | {"model_type": "qwen3", "hidden_size": 1024, "intermediate_size": 3072}
    | {"num_attention_heads": 16, "num_key_value_heads": 8},
    "qwen3-30b-a3b": _QWEN3 | {"model_type": "qwen3_moe"},
    "qwen3.5": _TWO
    | {"model_type": "qwen3_5_text", "layer_types": ["linear_attention", "full_attention"]},
    "llama-8b": _LLAMA | {"intermediate_size": 14336},
    "smollm2": _LLAMA
    | {"hidden_size": 576, "intermediate_size": 1536, "vocab_size": 49152}
    | {"num_attention_heads": 9, "num_key_value_heads": 3},
    "gpt2": {"model_type": "gpt2", "n_layer": 2},
    "gptj": {"model_type": "gptj", "n_layer": 2},
    "pythia-2.8b": _TWO
    | {"model_type": "gpt_neox", "hidden_size": 2560, "intermediate_size": 10240}
    | {"num_attention_heads": 32},
    "mistral": _TWO | {"model_type": "mistral", "sliding_window": 4096},
    "phi3": _TWO | {"model_type": "phi3"},
    "gemma2": _TWO | {"model_type": "gemma2"},
    "gemma4": _TWO | {"model_type": "gemma4_text"},
}
EVERY_TILE = [
    *("qwen3-0.6b:float16", "qwen3-0.6b:float32", "gemma4:bfloat16", "gemma4:float32"),
    *("gpt2:float32", "qwen3-30b-a3b:bfloat16", "qwen3.5:bfloat16"),
]
_INSTRUCTION = re.compile(r"/\*([0-9a-f]{4,})\*/\s+(?:@!?U?P\w+ )?(\S+)([^;]*);")


class _Unread:
    """Stands for a checkpoint's weights."""

    def __init__(self, stored):
        self._stored = stored

    def __contains__(self, name):
        return False

    def get(self, name, *shape, part=()):
        zeros = np.broadcast_to(np.float32(0), shape)[part]
        return Weight(name, zeros.shape, lambda: zeros, stored=self._stored)

    def has_new_bias(self, module):
        return False

    def skip(self, *names):
        pass


def variants(capability, cases):
    """All that those models launch there."""
    found, driver.library = {}, lambda: interpreter.library
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(driver, "launch", lambda *_: None)
        patch.setattr(driver.Buffer, "of", lambda gpu, _: driver.Buffer(gpu, 1))
        patch.setattr(weights, "array_of", _zeros_like)
        gpu = Gpu(0)
        gpu.tiles, gpu.processors = tiles_for(capability), 132
        gpu.kernel = lambda variant: found.setdefault(variant, Kernel(0, 0, 0, (0, 0)))
        for name, precision in (case.split(":") for case in cases):
            _launch_all(gpu, _decoder(name), precision)
    return list(found)


def _zeros_like(tensor):
    return np.broadcast_to(np.zeros((), tensor.dtype.numpy()), tensor.shape.numpy())


@cache
def _decoder(name):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(CONFIGS[name]))
        checkpoint = Checkpoint(Path(folder))
        stored = "float32" if name == "gpt2" else "bfloat16"
        return family_of(checkpoint)(checkpoint, _Unread(stored), 0)


def _launch_all(gpu, decoder, precision):
    graphs, held = graphs_of(decoder, Recipe(precision, for_gpu=True)), weights.Weights(gpu)
    for model in (graph.model() for graph in graphs.values()):
        chosen, rewriter = lowering.operators_of(model, gpu, held), Rewriter(model)
        for call, form in [(call, lowering.result_form(call, chosen)) for call in chosen]:
            rewriter.replace(chosen[call], form)
    head, one = lowering.head_of(model.graph[-1], gpu, held, 0), np.ones(1, int)
    for extras in Extras(), Extras(moments=True):
        head.summarise(Staging(gpu), Tensor(0), Entries(one, one, np.ones(1), 2 * one, extras))
    hidden = np.ones((1, head.depth), np.float32)
    TwoHeads(head, head, 0).reduce(hidden, hidden, one, np.ones(1))


def facts(variant, capability):
    with mock.patch.object(triton, "compile", wraps=triton.compile) as compiling:
        binary = compiler.compile_kernel(variant, capability)
        with triton.knobs.cache.scope():
            triton.knobs.cache.dir = compiler._folder()
            laid_out = triton.compile(*compiling.call_args.args).asm["ttgir"]
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        Path(file.name).write_bytes(binary.image)
        command = triton.knobs.nvidia.cuobjdump.path, "-sass", file.name
        text = subprocess.run(command, capture_output=True, check=True).stdout
    code = [(int(at, 16), name, rest) for at, name, rest in _INSTRUCTION.findall(text.decode())]
    loops = inner_loops(code)
    return {
        "kernel": binary.name,
        "constants": {name: x for name, x in variant.constants if name.isupper()},
        "moved": "shifts" in dict(variant.types),
        "sums": sums_in(laid_out),
        "instructions": len(code),
        "shared_bytes": binary.shared_bytes,
        "multiplies": bool(loops),
        "loops": [len(loop) for loop in loops],
        "spills": sum(name.startswith(("LDL", "STL")) for x in loops or [code] for _, name, _ in x),
    }


def sums_in(text):
    """How the columns of each `tl.sum` lie among the threads, which decides its order."""
    layouts = dict(re.findall(r"(?m)^(#\w+) = (.*)$", text))
    pattern = r'"tt.reduce"[^\n]*\n[^\n]*\n[^\n]*addf.*?\(tensor<\d+x(\d+)xf32, (#\w+)>'
    found = {f"{width} {layouts[name]}" for width, name in re.findall(pattern, text, re.S)}
    return sorted(re.sub(r"warpsPerCTA = \[\d+", "", each) for each in found)


def inner_loops(code):
    """Those that use the tensor cores, and hold no other that does. Waits lie behind the end."""
    end = max(at for at, name, _ in code if name == "EXIT")
    jumps = ((at, re.search(r"0x\w+", rest)) for at, name, rest in code if name.startswith("BRA"))
    loops = [(int(to[0], 16), at) for at, to in jumps if to and int(to[0], 16) < at < end]
    products = [at for at, name, _ in code if "MMA" in name]
    loops = [(first, last) for first, last in loops if any(first <= x <= last for x in products)]
    inner = [x for x in loops if not any(x != y and x[0] <= y[0] and y[1] <= x[1] for y in loops)]
    return [[x for x in code if first <= x[0] <= last] for first, last in inner]


def one_for_each_tile(capability):
    """Of kernels that differ only in their steps or sizes, the one that was found first."""
    chosen = {}
    for variant in variants(capability, EVERY_TILE):
        given = dict(variant.constants)
        key = [given.get(name, "given") for name in ("TERMS", "SPLIT", "shifts", "marks")]
        if variant.kernel.__name__ != "move":
            key += variant.warps, variant.stages, given.get("SIZE"), given.get("BM")
            key += [given.get("ADDS")] * bool(given.get("PIECE"))
        chosen.setdefault((variant.kernel, *key), variant)
    return chosen.values()


if __name__ == "__main__":
    capability, cases = int(sys.argv[1]), sys.argv[2:]
    for each in variants(capability, cases) if cases else one_for_each_tile(capability):
        print(json.dumps(facts(each, capability)), flush=True)
