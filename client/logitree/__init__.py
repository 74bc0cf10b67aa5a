"""The Python client: of a logitree server, of Triton, or of a model in this process."""

from logitree.async_client import AsyncClient
from logitree.client import Client
from logitree.core.errors import (
    DependencyError,
    HandleCancelledError,
    InvalidRequestError,
    LogitreeError,
    NotFoundError,
    OverloadedError,
    ServerError,
    TooLargeError,
    UnauthorizedError,
    UnavailableError,
)
from logitree.core.generation import Generation, GenerationStats, Token
from logitree.core.ranking import Ranked, Ranking
from logitree.core.results import Candidate, Stats, Verification
from logitree.core.routes.choose import Choice, Choices
from logitree.core.routes.divergence import Divergence, Divergences
from logitree.core.routes.perplexity import Perplexities, Perplexity
from logitree.core.routes.score import Score, Scores
from logitree.detokenization import AsyncDetokenizer, Detokenizer
from logitree.embedded import LoadError
from logitree.integrations.logit_bias.chooser import ApiChoice, ApiChooser, AsyncApiChooser
from logitree.integrations.ray import RayScorer
from logitree.lazy.handles import Handle
from logitree.lazy.prompts import Composite, Joined, Span

__all__ = [
    "ApiChoice",
    "ApiChooser",
    "AsyncApiChooser",
    "AsyncClient",
    "AsyncDetokenizer",
    "Candidate",
    "Choice",
    "Choices",
    "Client",
    "Composite",
    "DependencyError",
    "Detokenizer",
    "Divergence",
    "Divergences",
    "Generation",
    "GenerationStats",
    "Handle",
    "HandleCancelledError",
    "InvalidRequestError",
    "Joined",
    "LoadError",
    "LogitreeError",
    "NotFoundError",
    "OverloadedError",
    "Perplexities",
    "Perplexity",
    "Ranked",
    "Ranking",
    "RayScorer",
    "Score",
    "Scores",
    "ServerError",
    "Span",
    "Stats",
    "Token",
    "TooLargeError",
    "UnauthorizedError",
    "UnavailableError",
    "Verification",
]
