"""ONNX's operators as ours and back, a module for each family. Importing one registers it.

`common.py` imports the few that most models need. The others are imported together, when a node
needs one of them or a graph is saved.
"""

from typing import TYPE_CHECKING

from serrano_py.core.lazy import lazy_imports

if TYPE_CHECKING:
    from serrano_py.onnx_io.families import attention as attention
    from serrano_py.onnx_io.families import block_lookups as block_lookups
    from serrano_py.onnx_io.families import block_products as block_products
    from serrano_py.onnx_io.families import casts as casts
    from serrano_py.onnx_io.families import containers as containers
    from serrano_py.onnx_io.families import control as control
    from serrano_py.onnx_io.families import convolution as convolution
    from serrano_py.onnx_io.families import detection as detection
    from serrano_py.onnx_io.families import distances as distances
    from serrano_py.onnx_io.families import elementwise as elementwise
    from serrano_py.onnx_io.families import fused_attention as fused_attention
    from serrano_py.onnx_io.families import fused_layers as fused_layers
    from serrano_py.onnx_io.families import grouped_attention as grouped_attention
    from serrano_py.onnx_io.families import indexing as indexing
    from serrano_py.onnx_io.families import linear as linear
    from serrano_py.onnx_io.families import linear_models as linear_models
    from serrano_py.onnx_io.families import maps as maps
    from serrano_py.onnx_io.families import ngrams as ngrams
    from serrano_py.onnx_io.families import normalization as normalization
    from serrano_py.onnx_io.families import pooling as pooling
    from serrano_py.onnx_io.families import preprocessing as preprocessing
    from serrano_py.onnx_io.families import qlinear as qlinear
    from serrano_py.onnx_io.families import quantization as quantization
    from serrano_py.onnx_io.families import quantized_layers as quantized_layers
    from serrano_py.onnx_io.families import quantized_recurrent as quantized_recurrent
    from serrano_py.onnx_io.families import random as random
    from serrano_py.onnx_io.families import ranking as ranking
    from serrano_py.onnx_io.families import recurrent as recurrent
    from serrano_py.onnx_io.families import reductions as reductions
    from serrano_py.onnx_io.families import resizing as resizing
    from serrano_py.onnx_io.families import scaled_products as scaled_products
    from serrano_py.onnx_io.families import shapes as shapes
    from serrano_py.onnx_io.families import signals as signals
    from serrano_py.onnx_io.families import strings as strings
    from serrano_py.onnx_io.families import support_vectors as support_vectors
    from serrano_py.onnx_io.families import trees as trees
    from serrano_py.onnx_io.families import warping as warping
    from serrano_py.onnx_io.families import windows as windows
else:
    __getattr__, __dir__ = lazy_imports()
