"""Our operators in terms of ONNX's, a module for each family. Importing one registers it."""

from serrano_py.onnx_io.writers import catalogue as catalogue
from serrano_py.onnx_io.writers import containers as containers
from serrano_py.onnx_io.writers import entrywise as entrywise
from serrano_py.onnx_io.writers import images as images
from serrano_py.onnx_io.writers import networks as networks
from serrano_py.onnx_io.writers import quantization as quantization
from serrano_py.onnx_io.writers import rare as rare
from serrano_py.onnx_io.writers import sampling as sampling
from serrano_py.onnx_io.writers import shapes as shapes
