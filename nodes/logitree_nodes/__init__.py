"""logitree's nodes: plain Python, tensors in and out, on either host."""

from logitree_nodes.runtime.node import InputError, ModelError, Node, Request, Setup, Tensors
from logitree_nodes.runtime.triton import triton_model
from logitree_nodes.text.incremental import IncrementalDetokenizer

__all__ = [
    "IncrementalDetokenizer",
    "InputError",
    "ModelError",
    "Node",
    "Request",
    "Setup",
    "Tensors",
    "triton_model",
]
