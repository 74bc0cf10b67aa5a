"""/perplexity"""

from typing import Annotated

from msgspec import Meta

from logitree.core.call import Call, Extent, utf8_size
from logitree.core.errors import InvalidRequestError
from logitree.core.fields import about
from logitree.core.requests import CacheOptions, Request
from logitree.core.results import Reply, Result

_Size = Annotated[int, Meta(ge=1)] | None
Window = Annotated[_Size, about("In tokens. By default, the model's context.", flag=True)]
Stride = Annotated[_Size, about("In tokens. By default, the window.", flag=True)]


class PerplexityRequest(Request, kw_only=True):
    text: Annotated[str, about("Of any length.", flag=True)]
    window: Window = None
    stride: Stride = None

    def __post_init__(self) -> None:
        check_sizes(window=self.window, stride=self.stride)


def check_sizes(**sizes: int | None) -> None:
    for name, size in sizes.items():
        if size is not None and size < 1:  # In a tensor, 0 stands for the default.
            raise InvalidRequestError(f"{name} must be 1 or more, not {size}")


class PerplexityOptions(CacheOptions, total=False):
    window: int
    stride: int


class Perplexity(Result, frozen=True, kw_only=True):
    sum: Annotated[float, about("The text's natural log-probability.")]
    token_count: Annotated[int, about("How many tokens it has. Each is scored once.")]
    perplexity: Annotated[float, about("Per token. NaN for a text with no tokens.")]
    bits_per_byte: Annotated[float, about("Of its UTF-8. NaN for a text with no tokens.")]


class Perplexities(Reply[Perplexity], frozen=True):
    pass


class PerplexityCall(Call[PerplexityRequest]):
    """Score whole texts"""

    path, model, example = "/perplexity", "perplexity", '{"text": "Hi"}'
    request, result, reply = PerplexityRequest, Perplexity, Perplexities
    outputs = "sum", "token_count", "perplexity", "bits_per_byte"

    @staticmethod
    def extent(request: PerplexityRequest) -> Extent:
        return Extent(1, utf8_size(request.text) // 8, 0, 0)  # Nothing is padded.
