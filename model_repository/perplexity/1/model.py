from logitree_nodes import triton_model
from logitree_nodes.perplexity import Perplexity

TritonPythonModel = triton_model(Perplexity)
