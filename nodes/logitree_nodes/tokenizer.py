"""The tokenizer node: from pairs of texts to pairs of id lists, or from texts to padded ids."""

from pathlib import Path

from logitree_nodes.runtime.card import Card
from logitree_nodes.runtime.node import InputError, Request, Setup, Tensors
from logitree_nodes.runtime.turns import Steps, TakingTurns
from logitree_nodes.tensors.pairs import PaddedPairs
from logitree_nodes.tensors.rows import decode_text, naming_request, pad, require, to_column
from logitree_nodes.text.boundary import PairEncoder, encoding_options
from logitree_nodes.text.dry_runs import DryRuns
from logitree_nodes.text.prompts import PromptReader
from logitree_nodes.text.whole_texts import TextsToIds, stands_alone


class Tokenizer(TakingTurns):
    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self._encode = None if stands_alone(setup) else _Pairs(setup.path("model_dir"))
        self._texts_to_ids = TextsToIds(setup)
        self._dry_runs = DryRuns()

    def work(self, request: Request) -> Steps[Tensors]:
        inputs = request.inputs
        if "texts" in inputs or "strings" in inputs:
            return (yield from self._texts_to_ids(inputs))
        if not self._encode:
            raise InputError("this tokenizer has no built model, so it takes texts or strings only")
        return (yield from self._dry_runs.recall(inputs, self._encode(inputs)))


class _Pairs:
    def __init__(self, folder: Path) -> None:
        self._encoder, self._prompts = PairEncoder.load(folder), PromptReader(Card.read(folder))

    def __call__(self, inputs: Tensors) -> Steps[Tensors]:
        require(inputs, "continuation")
        splits, texts = [], []
        for row, [raw] in enumerate(inputs["continuation"]):
            with naming_request(row):
                options, text = encoding_options(inputs, row), decode_text(raw, "continuation")
                parts = yield from self._prompts.row(inputs, row)
                splits.append((yield from self._encoder.encode(parts, [text], **options)))
            texts.append(splits[-1].overlap.encode() + raw)
        outputs = PaddedPairs.write((split.prompt, split.continuations[0]) for split in splits) | {
            "prompt_spans": pad([split.spans for split in splits], 0),
            "prompt_overlap": to_column([split.overlap.encode() for split in splits], object),
            "scored_text": to_column(texts, object),
            "token_ends": pad([split.ends for split in splits]),
        }
        # Second names, for an ensemble that both uses these and returns them.
        copied = "prompt_lengths", "continuation_ids", "continuation_lengths"
        return outputs | {f"{name}_copy": outputs[name] for name in copied}
