"""A language model's nodes and ensembles are `NAME.score_ids` and so on, or have plain names."""

from collections.abc import Collection, Iterable, Mapping

from logitree_server.host.config import ModelConfig

LOGITS = "logits"


def qualified(owner: str, plain: str) -> str:
    return f"{owner}.{plain}" if owner else plain


def language_models(names: Iterable[str]) -> list[str]:
    """Those that have a name. The name itself may have dots."""
    return [name.removesuffix(f".{LOGITS}") for name in names if name.endswith(f".{LOGITS}")]


def owner_of(name: str, owners: Collection[str]) -> str:
    """Empty for a plain name."""
    return owner if (owner := name.rpartition(".")[0]) in owners else ""


def first_of(configs: Mapping[str, ModelConfig]) -> str | None:
    """The language model that also has the plain names: its logits are a step to theirs."""
    for owner in language_models(configs):
        if steps_of(configs[qualified(owner, LOGITS)]) == [LOGITS]:
            return owner
    return None


def steps_of(config: ModelConfig) -> list[str]:
    return [step.model_name for step in config.ensemble_scheduling.step]


def callees_of(config: ModelConfig) -> dict[str, str]:
    """By parameter. One whose name ends in _model has the name of a model that the node calls."""
    return {key: x.string_value for key, x in config.parameters.items() if key.endswith("_model")}
