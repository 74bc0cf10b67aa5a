"""llama-cpp-python, used as well as its API allows.

A batch holds a tree of sequences in one unified cache, so that a prefix is computed once, and only
scored rows get logits. Keys and values are float16, which is its default.
"""

from functools import cache, partial
from pathlib import Path
from typing import Any

import llama_cpp
import numpy as np
import torch
from safetensors.torch import load_file

from benchmarks.peers.converted import converted
from benchmarks.peers.packing import Pack, Pair, packs
from benchmarks.peers.timing import WARM_UP, timed
from tests.support.llama_gguf import write_gguf

_SEQUENCES = 64
_STORED = {"float32": "F32", "float16": "F16", "bfloat16": "BF16"}


def types(has_bfloat16: bool) -> list[str]:
    return ["float32", "float16", "bfloat16"] if has_bfloat16 else ["float32", "float16"]


def offer(pairs: list[Pair]) -> dict[str, Any]:
    settings = {"flash": [True, False], "ubatch": [512, 128]}
    if len(list(packs(pairs, 1))) > len(list(packs(pairs, 384))):
        settings["pack"] = [384, 1]
    return {"sharing": True, "settings": settings}


def score(
    setup: dict[str, str], pairs: list[Pair], flash: bool, ubatch: int, pack: int = 1
) -> dict[str, Any]:
    weights = _load(setup["model"], setup["dtype"], setup["scratch"])
    settings = llama_cpp.llama_context_default_params()
    settings.n_ctx = settings.n_batch = pack + max(len(p + c) for p, c in pairs + WARM_UP)
    settings.n_ubatch, settings.flash_attn_type = ubatch, int(flash)
    settings.n_seq_max, settings.kv_unified = _SEQUENCES, True
    settings.n_threads = settings.n_threads_batch = torch.get_num_threads()
    context = llama_cpp.llama_init_from_model(weights, settings)
    batch = llama_cpp.llama_batch_init(settings.n_batch, 0, _SEQUENCES)
    vocabulary = llama_cpp.llama_vocab_n_tokens(llama_cpp.llama_model_get_vocab(weights))

    def sums(pairs: list[Pair]) -> list[float]:
        totals, last = np.zeros(len(pairs)), 0
        for tree in packs(pairs, pack, _SEQUENCES):
            _decode(context, batch, tree, last)
            rows, last = tree.rows, len(tree.paths) - 1
            logits = llama_cpp.llama_get_logits(context)
            logits = torch.from_numpy(np.ctypeslib.as_array(logits, (len(rows), vocabulary)))
            torch.log_softmax(logits, -1, out=logits)
            read, targets, owners = np.array(tree.reads).T
            np.add.at(totals, owners, logits.numpy()[np.searchsorted(rows, read), targets])
        return totals.tolist()

    sums(WARM_UP)
    result = timed(sums, pairs)
    llama_cpp.llama_batch_free(batch)
    llama_cpp.llama_free(context)
    return result


def _decode(context: Any, batch: Any, tree: Pack, last: int) -> None:
    """Each path is a sequence. `last` is the one of the batch before that has the kept cells."""
    memory = llama_cpp.llama_get_memory(context)
    llama_cpp.llama_memory_seq_keep(memory, last)
    llama_cpp.llama_memory_seq_rm(memory, last, tree.kept, -1)
    counts, rows = [0] * len(tree.ids), set(tree.rows)
    for sequence, path in enumerate(tree.paths):
        kept = sum(cell < tree.kept for cell in path)
        llama_cpp.llama_memory_seq_cp(memory, last, sequence, 0, kept)
        for at in (cell - tree.kept for cell in path[kept:]):
            batch.seq_id[at][counts[at]] = sequence
            counts[at] += 1
    kept = sum(cell < tree.kept for cell in tree.paths[last]) if last < len(tree.paths) else 0
    llama_cpp.llama_memory_seq_rm(memory, last, kept, -1)
    batch.n_tokens = len(tree.ids)
    for at, token in enumerate(tree.ids):
        batch.token[at], batch.pos[at] = token, tree.positions[at]
        batch.n_seq_id[at], batch.logits[at] = counts[at], at in rows
    if llama_cpp.llama_decode(context, batch):
        raise RuntimeError("llama_decode failed")


@cache
def _load(model: str, dtype: str, scratch: str) -> Any:
    folder = converted(Path(scratch, f"llama-{dtype}"), partial(_convert, Path(model), dtype))
    llama_cpp.llama_backend_init()
    settings = llama_cpp.llama_model_default_params()
    return llama_cpp.llama_model_load_from_file(bytes(folder / "model.gguf"), settings)


def _convert(model: Path, dtype: str, folder: Path) -> None:
    weights = {k: v.float().numpy() for k, v in load_file(model / "model.safetensors").items()}
    write_gguf(model, weights, folder / "model.gguf", _STORED[dtype])
