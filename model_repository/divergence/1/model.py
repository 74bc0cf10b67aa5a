from logitree_nodes import triton_model
from logitree_nodes.divergence import Divergence

TritonPythonModel = triton_model(Divergence)
