from logitree_nodes import triton_model
from logitree_nodes.relevance.reranker import Reranker

TritonPythonModel = triton_model(Reranker)
