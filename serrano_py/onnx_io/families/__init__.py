"""ONNX's operators as ours and back, a module for each family. Importing one registers it."""

from serrano_py.onnx_io.families import attention as attention
from serrano_py.onnx_io.families import casts as casts
from serrano_py.onnx_io.families import containers as containers
from serrano_py.onnx_io.families import control as control
from serrano_py.onnx_io.families import convolution as convolution
from serrano_py.onnx_io.families import detection as detection
from serrano_py.onnx_io.families import elementwise as elementwise
from serrano_py.onnx_io.families import fused_layers as fused_layers
from serrano_py.onnx_io.families import indexing as indexing
from serrano_py.onnx_io.families import linear as linear
from serrano_py.onnx_io.families import ngrams as ngrams
from serrano_py.onnx_io.families import normalization as normalization
from serrano_py.onnx_io.families import pooling as pooling
from serrano_py.onnx_io.families import quantization as quantization
from serrano_py.onnx_io.families import random as random
from serrano_py.onnx_io.families import ranking as ranking
from serrano_py.onnx_io.families import recurrent as recurrent
from serrano_py.onnx_io.families import reductions as reductions
from serrano_py.onnx_io.families import resizing as resizing
from serrano_py.onnx_io.families import shapes as shapes
from serrano_py.onnx_io.families import signals as signals
from serrano_py.onnx_io.families import warping as warping
from serrano_py.onnx_io.families import windows as windows
