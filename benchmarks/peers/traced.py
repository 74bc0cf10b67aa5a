"""transformers' Llama as a function of plain tensors, which OpenVINO's converter can trace."""

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM


class _Cache:
    def __init__(self, past: Tensor) -> None:
        self.past, self.added = past, []  # past: [layers, 2, heads, cells, head size]

    def update(
        self, keys: Tensor, values: Tensor, layer: int, *_: object, **__: object
    ) -> tuple[Tensor, Tensor]:
        self.added.append(torch.cat([keys, values]))
        old_keys, old_values = self.past[layer].split(1)
        return torch.cat([old_keys, keys], 2), torch.cat([old_values, values], 2)


class _Scorer(torch.nn.Module):
    def __init__(self, model: str) -> None:
        super().__init__()
        self.network = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)

    def forward(
        self,
        ids: Tensor,
        positions: Tensor,
        rows: Tensor,
        read: Tensor,
        targets: Tensor,
        mask: Tensor,
        past: Tensor,
    ) -> tuple[Tensor, Tensor]:
        trunk, cache = self.network.model, _Cache(past)
        hidden = trunk.embed_tokens(ids[None])
        rotation, mask = trunk.rotary_emb(hidden, positions[None]), mask[None, None]
        for layer in trunk.layers:
            hidden = layer(
                hidden, attention_mask=mask, position_embeddings=rotation, past_key_values=cache
            )
        logits = self.network.lm_head(trunk.norm(hidden[0].index_select(0, rows)))
        return logits.log_softmax(-1)[read, targets], torch.stack(cache.added)


def traceable(model: str) -> tuple[torch.nn.Module, tuple[Tensor, ...], list[list[int]]]:
    """The module, an example of its inputs, and their shapes, with -1 for a size that varies."""
    scorer = _Scorer(model).eval()
    config = scorer.network.config
    outer, size = [config.num_hidden_layers, 2, config.num_key_value_heads], config.head_dim
    indexes = [torch.arange(3) for _ in range(5)]
    example = (*indexes, torch.zeros(3, 7), torch.zeros(*outer, 4, size))
    return scorer, example, [[-1]] * 5 + [[-1, -1], [*outer, -1, size]]
