"""Calls to perplexity."""

from logitree.core.calls.call import STATS, Call, Extent, column
from logitree.core.host import Tensors
from logitree.core.requests import PerplexityRequest
from logitree.core.results import Perplexity

_FIELDS = ["sum", "token_count", "perplexity", "bits_per_byte"]


class PerplexityCall(Call[PerplexityRequest, Perplexity]):
    model = "perplexity"

    @staticmethod
    def extent(request: PerplexityRequest) -> Extent:
        return Extent(1, len(request.text) // 8, 0, 0)  # Only its size counts: nothing is padded.

    def output_names(self) -> list[str]:
        return _FIELDS + STATS

    def _texts_or_ids(self) -> Tensors:
        return {"text": column([request.text for request in self.requests], object)}

    def _result(self, outputs: Tensors, row: int) -> Perplexity:
        fields = {name: outputs[name][row, 0].item() for name in _FIELDS}
        return Perplexity(i=self.start + row, key=self.requests[row].key, **fields)
