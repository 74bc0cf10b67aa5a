"""The contract of OpenVINO Model Server's tokenizer nodes, which fits around any logits model."""

import sys

import numpy as np

from logitree_nodes.runtime.card import CARD_FILE
from logitree_nodes.runtime.node import InputError, Setup, Tensors
from logitree_nodes.runtime.turns import Steps
from logitree_nodes.tensors.rows import (
    check_cells,
    decode_text,
    naming_request,
    pad,
    read_mask,
    require,
    to_column,
)
from logitree_nodes.tensors.zero_ended import from_rows, to_rows
from logitree_nodes.text import codecs
from logitree_nodes.text.tokenizer_file import tokenizer_path


def stands_alone(setup: Setup) -> bool:
    """Whether the node has a `model_path` and no built model, and so offers this contract only."""
    has_card = (setup.path("model_dir") / CARD_FILE).exists()
    return bool(setup.parameters.get("model_path")) and not has_card


class TextsToIds:
    def __init__(self, setup: Setup) -> None:
        most = setup.integer("max_ids_arr_length", 1024, least=1)
        self._encode, self._debug = codecs.encoder(tokenizer_path(setup), most), setup.flag("debug")

    def __call__(self, inputs: Tensors) -> Steps[Tensors]:
        if len(inputs) > 1:
            raise InputError("send texts or strings alone, with no other input")
        texts = from_rows(inputs["texts"]) if "texts" in inputs else inputs["strings"]
        rows = []
        for row, [text] in enumerate(texts):
            with naming_request(row):
                rows.append(np.array(self._encode(decode_text(text, "the text")), np.int64))
            yield
        if self._debug:
            print(f"[tokenizer] ids per text: {[len(ids) for ids in rows]}", file=sys.stderr)
        mask = (ids := pad(rows)) >= 0
        return {
            "input_ids": ids * mask,
            "attention_mask": mask.astype(np.int64),
            "position_ids": np.arange(ids.shape[1]) * mask,
        }


class LogitsToTexts:
    def __init__(self, setup: Setup) -> None:
        self._most = setup.integer("max_buffer_length", 4096, least=1)
        self._decode, self._debug = codecs.decoder(tokenizer_path(setup)), setup.flag("debug")

    def __call__(self, inputs: Tensors) -> Steps[Tensors]:
        require(inputs, "logits", "input_ids")
        logits, mask = inputs["logits"], read_mask(inputs)
        if logits.shape[1] not in (1, mask.shape[1]) or not logits.shape[2]:
            raise InputError(
                f"logits has the shape {list(logits.shape)}, but needs a row for each of the "
                f"{mask.shape[1]} input_ids, or only the last one"
            )
        texts = []
        for ids, places, rows in zip(inputs["input_ids"], mask, logits, strict=True):
            last = rows[min(np.flatnonzero(places).max(initial=0), len(rows) - 1)]
            best = np.where(np.isnan(last), -np.inf, last).argmax()
            text = self._decode([*ids[places].tolist(), int(best)]).encode()
            texts.append(text[: self._most].decode(errors="ignore").encode())
            yield
        if self._debug:
            print(f"[detokenizer] bytes per text: {[len(text) for text in texts]}", file=sys.stderr)
        check_cells("texts", len(texts), max(map(len, texts)))
        strings = to_column(texts, object)
        return {"texts": to_rows(strings), "strings": strings}
