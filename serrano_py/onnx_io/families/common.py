"""The families that most models are made of, which are imported with the reader."""

from serrano_py.onnx_io.families import casts as casts
from serrano_py.onnx_io.families import convolution as convolution
from serrano_py.onnx_io.families import elementwise as elementwise
from serrano_py.onnx_io.families import indexing as indexing
from serrano_py.onnx_io.families import linear as linear
from serrano_py.onnx_io.families import normalization as normalization
from serrano_py.onnx_io.families import pooling as pooling
from serrano_py.onnx_io.families import reductions as reductions
from serrano_py.onnx_io.families import shapes as shapes
from serrano_py.onnx_io.nodes import CONVERTERS

#: The operators that can be read with no further import. `CONVERTERS` itself cannot tell, since
#: another thread may be part of the way through a family.
OPERATORS = frozenset(CONVERTERS)
