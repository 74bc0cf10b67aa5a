from logitree_nodes import triton_model
from logitree_nodes.vocabulary import Vocabulary

TritonPythonModel = triton_model(Vocabulary)
