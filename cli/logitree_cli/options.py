"""What each command is asked to do. `commands/flags` parses these, and describes each flag."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, Literal

from logitree.embedded import ModelOptions
from logitree_server.settings import Limits, LogprobsMode

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@dataclass(frozen=True, kw_only=True)
class Options:
    module: ClassVar[str]  # Whose `run` takes them.


@dataclass(frozen=True, kw_only=True)
class JobOptions(Options):
    """Of `score`, `choose`, `perplexity`, `divergence` and `generate`."""

    module = "jobs.run"
    command: str
    fields: dict[str, Any] = field(default_factory=dict)  # Of a request, in their declared order.

    model: str | None = None
    against: str | None = None
    model_options: ModelOptions = field(default_factory=ModelOptions)
    url: str | None = None
    api_key: str | None = field(default=None, repr=False)
    ca_cert: Path | None = None
    timeout: float | None = None

    files: Sequence[str] = ()
    format: str | None = None
    encoding: str | None = None
    no_quoting: bool = False
    sheet: str | None = None
    column: Sequence[tuple[str, str]] = ()  # Each column, with the field that it gives.
    columns: Sequence[str] = ()
    template: Sequence[tuple[str, str]] = ()  # Each field, with its source.
    chat: bool = False

    label: Sequence[Sequence[str]] = ()
    gold_from: int | None = None
    calibrate: bool = False
    blank: Sequence[str] = ()

    output: str | None = None
    overwrite: bool = False
    summary: Path | None = None
    group_by: str | None = None
    keep_input: bool = False
    min_perplexity: float | None = None
    max_perplexity: float | None = None
    per: Literal["token", "word"] | None = None

    on_error: Literal["stop", "skip"] = "stop"
    rejects: str | None = None
    in_flight: int | None = None
    shard: tuple[int, int] | None = None
    ray: str | None = None

    @property
    def skips(self) -> bool:
        return self.on_error == "skip"


@dataclass(frozen=True, kw_only=True)
class CompareOptions(Options):
    module = "commands.compare.run"
    a: Path
    others: Sequence[Path]
    output: Path | None = None
    overwrite: bool = False
    summary: Path | None = None
    group_by: str | None = None


@dataclass(frozen=True, kw_only=True)
class ServerOptions(Options):
    host: str
    http_port: int
    grpc_port: int
    limits: Limits
    log_level: str
    logprobs_mode: LogprobsMode
    model_control: Literal["none", "explicit"]
    api_key: str | None = field(default=None, repr=False)
    allow_origin: Sequence[str] = ()
    allow_host: Sequence[str] = ()
    tls_cert: Path | None = None
    tls_key: Path | None = None


@dataclass(frozen=True, kw_only=True)
class ServeOptions(ServerOptions):
    module = "commands.serve"
    models: Sequence[str]
    model_options: ModelOptions
    model_repository: Path | None = None


@dataclass(frozen=True, kw_only=True)
class GatewayOptions(ServerOptions):
    module = "commands.gateway"
    upstream: str
    upstream_ca_cert: Path | None = None
    upstream_cert: Path | None = None
    upstream_key: Path | None = None


@dataclass(frozen=True, kw_only=True)
class BuildOptions(Options):
    module = "commands.build"
    models: Sequence[str]
    model_options: ModelOptions
    out: Path
    update: bool


@dataclass(frozen=True, kw_only=True)
class ComposeOptions(Options):
    module = "commands.compose"
    models: Sequence[str]
    model_options: ModelOptions
    gpus: Sequence[str]
    out: Path
    overwrite: bool
    image: str | None = None


@dataclass(frozen=True, kw_only=True)
class InspectOptions(Options):
    module = "commands.inspect"
    model: str
    model_options: ModelOptions


@dataclass(frozen=True, kw_only=True)
class CacheOptions(Options):
    module = "commands.cache"
    action: str
    days: int | None = None


@dataclass(frozen=True, kw_only=True)
class EvalOptions(Options):
    module = "commands.eval"
    words: Sequence[str]  # For lm-evaluation-harness.
