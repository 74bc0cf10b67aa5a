"""The configs of several language models, made from those of one.

The first keeps the plain names. Triton has no aliases, so under its own name are ensembles of one
step, which lead to the plain ones.
"""

from collections.abc import Collection
from copy import deepcopy

from tritonclient.grpc import model_config_pb2

from logitree_server.host.config import ModelConfig
from logitree_server.host.names import callees_of, qualified


def renamed(config: ModelConfig, owner: str, plain_names: Collection[str]) -> ModelConfig:
    """Its steps and its calls go to the models of the same owner."""
    own = deepcopy(config)
    own.name = qualified(owner, config.name)
    if config.name == "perplexity" and "score_model" not in config.parameters:  # An older one's.
        own.parameters["score_model"].string_value = "score_ids"
    for step in own.ensemble_scheduling.step:
        if step.model_name in plain_names:
            step.model_name = qualified(owner, step.model_name)
    for key, callee in callees_of(own).items():
        if callee in plain_names:
            own.parameters[key].string_value = qualified(owner, callee)
    return own


def second_name(config: ModelConfig, owner: str) -> ModelConfig:
    """For the first model. A node that cannot be a step runs twice, and none such has weights."""
    own = _leading_to(config) if _can_be_step(config) else deepcopy(config)
    own.name = qualified(owner, config.name)
    return own


def _can_be_step(config: ModelConfig) -> bool:
    """An ensemble cannot have an input and an output of one name."""
    return not (
        config.model_transaction_policy.decoupled
        or config.HasField("sequence_batching")
        or {tensor.name for tensor in config.input} & {tensor.name for tensor in config.output}
    )


def _leading_to(config: ModelConfig) -> ModelConfig:
    own = model_config_pb2.ModelConfig(platform="ensemble", max_batch_size=config.max_batch_size)
    step = own.ensemble_scheduling.step.add(model_name=config.name, model_version=-1)
    for x in config.input:
        own.input.add(name=x.name, data_type=x.data_type, dims=x.dims, optional=x.optional)
        step.input_map[x.name] = x.name
    for x in config.output:
        own.output.add(name=x.name, data_type=x.data_type, dims=x.dims)
        step.output_map[x.name] = x.name
    return own
