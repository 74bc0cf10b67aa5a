from logitree_nodes import triton_model
from logitree_nodes.relevance.tokenizer import RerankTokenizer

TritonPythonModel = triton_model(RerankTokenizer)
