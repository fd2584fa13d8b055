"""ONNX's operators in terms of ours, a module for each family. Importing one registers it."""

from serrano_py.onnx_io.converters import attention as attention
from serrano_py.onnx_io.converters import containers as containers
from serrano_py.onnx_io.converters import control as control
from serrano_py.onnx_io.converters import entrywise as entrywise
from serrano_py.onnx_io.converters import images as images
from serrano_py.onnx_io.converters import indexing as indexing
from serrano_py.onnx_io.converters import networks as networks
from serrano_py.onnx_io.converters import normalization as normalization
from serrano_py.onnx_io.converters import quantization as quantization
from serrano_py.onnx_io.converters import rare as rare
from serrano_py.onnx_io.converters import rearranging as rearranging
from serrano_py.onnx_io.converters import reductions as reductions
from serrano_py.onnx_io.converters import sampling as sampling
from serrano_py.onnx_io.converters import shapes as shapes
