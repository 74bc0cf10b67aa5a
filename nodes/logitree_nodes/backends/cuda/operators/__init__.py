"""The launches that do each operator's work. Each class has the name of its operator."""

from logitree_nodes.backends.cuda.operators.attention import SelfAttention
from logitree_nodes.backends.cuda.operators.base import Operator
from logitree_nodes.backends.cuda.operators.dense import MatrixProduct, Norm, Store
from logitree_nodes.backends.cuda.operators.experts import MatrixExperts
from logitree_nodes.backends.cuda.operators.recurrence import Convolution, Recurrence

_ALL: list[type[Operator]] = [
    Norm,
    Store,
    MatrixProduct,
    SelfAttention,
    MatrixExperts,
    Convolution,
    Recurrence,
]
OPERATORS = {kind.__name__: kind for kind in _ALL}
