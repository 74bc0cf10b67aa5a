"""The reranker node: from one or two scored rows for each document to its relevance."""

import numpy as np

from logitree_nodes.relevance.methods import scores
from logitree_nodes.runtime.node import InputError, Request, Tensors
from logitree_nodes.runtime.turns import Steps, TakingTurns


class Reranker(TakingTurns):
    def work(self, request: Request) -> Steps[Tensors]:
        counts = (inputs := request.inputs)["row_counts"][:, 0]
        rows = {len(array) for name, array in inputs.items() if name != "row_counts"}
        lengths = inputs["continuation_lengths"][:, 0]
        if not (len(counts) and set(counts) <= {1, 2} and rows == {counts.sum()} and lengths.all()):
            raise InputError("the inputs are not those of one call to rerank_tokenizer")
        firsts, found = counts.cumsum() - counts, np.empty((len(counts), 2))
        for at, (first, count) in enumerate(zip(firsts, counts, strict=True)):
            sums = inputs["sum"][first : first + count, 0].tolist()
            found[at] = scores(sums, int(lengths[first]))
            yield
        return {
            "raw_score": found[:, :1].copy(),
            "relevance_score": found[:, 1:].copy(),
            "tokens_requested": np.add.reduceat(inputs["row_tokens_requested"], firsts),
            "tokens_computed": np.add.reduceat(inputs["row_tokens_computed"], firsts),
            "forward_passes": inputs["row_forward_passes"][firsts],
            "seconds": inputs["row_seconds"][firsts],
        }
