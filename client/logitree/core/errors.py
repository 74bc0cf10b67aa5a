"""Every way in which a call fails, and the status that stands for each on the wire."""

import re
from typing import ClassVar, Self

# Triton puts the ensemble's name first.
_ENSEMBLES = re.compile(r"(?:in ensemble '[^']*', )*")
_NAMES_REQUEST = re.compile(_ENSEMBLES.pattern + r"request (\d+): (.*)", re.DOTALL)
_BUSY = "the server is busy: "  # gRPC has one status for this and for a message that is too large.
# In our words or in Triton's: a model or a tensor that an older repository lacks.
_OUTDATED = re.compile(
    r"unknown model:? '(divergence|perplexity|rerank|vocabulary)'"
    r"|(?=.*model '(score_text|choose|generate)').*(has no|unexpected inference) (in|out)put "
    r"'(parts|messages|isolated?|top_logprobs|repetition_penalty)'"
    r"|(?=.*model 'score_ids').*(has no|unexpected inference) (in|out)put '(prompt_spans|isolated)'"
    r"|(?=.*model 'score_(ids|text)').*(has no|unexpected inference) (in|out)put "
    r"'(turn_\w+|continuation_mask|(token_)?(entropy|ranks)|words|word_\w+)'"
    r"|.*(has no|unexpected inference) (in|out)put '(add_eos|candidate_\w+|prompt_mask|keep_places"
    r"|give_hidden|hidden)'"
)
_BUILD_AGAIN = (
    ". The model repository is too old for this: "
    "build it again with `logitree build MODEL --out DIR`, and restart the server"
)
# Triton's own header for this, triton_grpc_error, makes it crash after some dozens of errors.
STREAM_STATUS = "logitree-stream-status"
# By the words of Triton, or of our adapter to it. Any other error is about the request.
_STATUS_OF_TEXT = {
    "UNAVAILABLE": re.compile(r"Server (not ready|exiting)|the request was cancelled"),
    "NOT_FOUND": re.compile(r"Request for unknown model"),
    "INTERNAL": re.compile(r"the node failed with|Failed to |Stub process|Unable to "),
}
_GRPC_SIZE = re.compile(r"message larger than max(?: \((\d+) vs\. (\d+)\))?")

MOST_GRPC_BYTES = (1 << 31) - 1


class LogitreeError(Exception):
    http_status: ClassVar[int] = 500
    grpc_status: ClassVar[str] = "INTERNAL"
    index: int | None = None  # Of the request that it is about, if any.

    def __init__(self, *args: object) -> None:
        super().__init__(*args)
        self.cause = str(self).removeprefix(_BUSY)

    @classmethod
    def about(cls, index: int, cause: str) -> Self:
        error = cls(f"request {index}: {cause}")
        error.index, error.cause = index, cause
        return error


class InvalidRequestError(LogitreeError):
    """The input is wrong, and nothing ran. `index` is the first bad request, if it is about one."""

    http_status, grpc_status = 400, "INVALID_ARGUMENT"


class UnauthorizedError(LogitreeError):
    """The API key is missing or wrong, or a server with no key does not know its name in `url`."""

    http_status, grpc_status = 401, "UNAUTHENTICATED"


class NotFoundError(LogitreeError):
    """The server has no such model, version or route."""

    http_status, grpc_status = 404, "NOT_FOUND"


class TooLargeError(LogitreeError):
    """The message is past the server's size limit."""

    http_status, grpc_status = 413, "RESOURCE_EXHAUSTED"


class OverloadedError(LogitreeError):
    """A limit is reached for now. Nothing ran, and the same call may succeed later."""

    http_status, grpc_status = 429, "RESOURCE_EXHAUSTED"

    @classmethod
    def because(cls, cause: str) -> "OverloadedError":
        return cls(_BUSY + cause)


class UnavailableError(LogitreeError):
    """The server cannot be reached, or did not answer in time."""

    http_status, grpc_status = 503, "UNAVAILABLE"


class ServerError(LogitreeError):
    """The server failed, through no fault of the caller."""


class HandleCancelledError(LogitreeError):
    """The handle was cancelled, or its client was closed, before it had a value."""


class DependencyError(LogitreeError):
    """A handle in the prompt has no value. `__cause__` is the failure where it began."""


def with_remedy(message: str) -> str:
    """For an error that a newer build would not give. A host itself knows only what is missing."""
    is_outdated = _OUTDATED.search(message[:300])
    missing, lists, others = message.partition(": there are ")
    is_unloaded = lists and "logits" not in others.split(", ")
    if not is_outdated or is_unloaded or _BUILD_AGAIN in message:
        return message
    return missing + _BUILD_AGAIN


# HAProxy cancels a gRPC call whose replica is cut off.
_OF_PROXIES = {"403": "401", "502": "503", "504": "503", "CANCELLED": "503"}


def from_status(status: str, message: str) -> LogitreeError:
    """The error for an HTTP status code or the name of a gRPC one.

    KServe's errors carry nothing but text, so here alone a request's index is read back from it.
    """
    if (own := _ENSEMBLES.sub("", message, count=1)).startswith(_BUSY):
        return OverloadedError(own)
    if status == TooLargeError.grpc_status and (found := _GRPC_SIZE.search(message)):
        return _over_grpc_limit(*found.groups())
    message = with_remedy(message)
    status = _OF_PROXIES.get(status, status)
    for kind in LogitreeError.__subclasses__():
        if status in (str(kind.http_status), kind.grpc_status):
            named = _NAMES_REQUEST.fullmatch(message)
            return kind.about(int(named[1]), named[2]) if named else kind(message)
    return ServerError(message)


def from_stream(message: str) -> LogitreeError:
    """The error for a text on a gRPC stream, from a server that gives no status with it."""
    found = (status for status, start in _STATUS_OF_TEXT.items() if start.match(message))
    return from_status(next(found, InvalidRequestError.grpc_status), message)


def _over_grpc_limit(size: str | None, most: str | None) -> TooLargeError:
    """gRPC refuses a message before our server sees it, which is what bounds the memory."""
    subject = f"the gRPC message of {size} bytes" if size else "the gRPC message"
    if most and int(most) >= MOST_GRPC_BYTES:
        return TooLargeError(f"{subject} is over gRPC's fixed limit of 2 GiB: send less in a call")
    limit = f" of {int(most) / (1 << 20):g} MiB" if most else ""
    return TooLargeError(f"{subject} is over the server's limit{limit} (--max-body-mb)")
