"""NumPy's functions on symbols, composed from the operators. Importing a family fills the table."""

from serrano_py.numpy_api import complexes as complexes
from serrano_py.numpy_api import creation as creation
from serrano_py.numpy_api import elementwise as elementwise
from serrano_py.numpy_api import grids as grids
from serrano_py.numpy_api import histograms as histograms
from serrano_py.numpy_api import indexing as indexing
from serrano_py.numpy_api import joining as joining
from serrano_py.numpy_api import linalg as linalg
from serrano_py.numpy_api import nans as nans
from serrano_py.numpy_api import norms as norms
from serrano_py.numpy_api import padding as padding
from serrano_py.numpy_api import products as products
from serrano_py.numpy_api import quantiles as quantiles
from serrano_py.numpy_api import reductions as reductions
from serrano_py.numpy_api import shapes as shapes
from serrano_py.numpy_api import signals as signals
from serrano_py.numpy_api import sorting as sorting
from serrano_py.numpy_api import spectra as spectra
from serrano_py.numpy_api import statistics as statistics
from serrano_py.numpy_api import ufuncs as ufuncs
