"""Complex arrays, as pairs of real symbols. Importing a family enters its rules in the table."""

from serrano_py.numpy_api.complexes import creation as creation
from serrano_py.numpy_api.complexes import fft as fft
from serrano_py.numpy_api.complexes import linear as linear
from serrano_py.numpy_api.complexes import nonlinear as nonlinear
from serrano_py.numpy_api.complexes import products as products
