import sys
from pathlib import Path

# The examples import each other by name, as scripts of one folder do.
sys.path.insert(0, str(Path(__file__).parents[2] / "examples"))
