"""Scores from transformers, and ours in the same form."""

import numpy as np

from tests.support import oracle


def reference_logits(model, ids, spans=()):
    import torch

    layout = {}
    if any(spans):  # OPT would count its positions from the mask.
        layout["attention_mask"] = _masks(model, len(ids), spans)
        layout["position_ids"] = torch.arange(len(ids))[None]
    with torch.no_grad():
        return model(torch.tensor([ids]), **layout).logits[0].double().numpy()


def _masks(model, length, spans):
    """transformers takes a mask of four axes as it is, so the sliding window has to be in it."""
    import torch

    def mask(window):
        seen = np.triu(oracle.block_mask(length, spans), 1 - (window or length))
        return torch.tensor(np.where(seen, 0, -np.inf)[None, None], dtype=model.dtype)

    window = getattr(model.config, "sliding_window", None)
    if getattr(model.config, "layer_types", None):
        return {"full_attention": mask(None), "sliding_attention": mask(window)}
    return mask(window)


def scored(engine, pairs, **columns):
    rows = engine.score(pairs, **columns)["logprobs"]
    return np.concatenate([row[: len(c)] for row, (_, c) in zip(rows, pairs, strict=True)])


def reference_logprobs(model, prompt, continuation, spans=()):
    rows = reference_logits(model, prompt + continuation[:-1], spans)[len(prompt) - 1 :]
    rows = rows - rows.max(axis=1, keepdims=True)
    return rows[np.arange(len(rows)), continuation] - np.log(np.exp(rows).sum(axis=1)), rows
