"""A model as Hugging Face lays it out. Only JSON, safetensors and GGUF are ever read."""

from logitree_nodes.models.checkpoint.model import Checkpoint
from logitree_nodes.models.checkpoint.weight import Stack, Weight
from logitree_nodes.models.checkpoint.weights import SAFETENSORS, Weights, weight_files

__all__ = ["SAFETENSORS", "Checkpoint", "Stack", "Weight", "Weights", "weight_files"]
