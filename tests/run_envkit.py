"""envkit from this checkout, installed or not, with no PYTHONPATH that would reach the target."""

import runpy
import sys
from pathlib import Path

sys.path[0] = str(Path(__file__).parent.parent)
runpy.run_module("envkit", run_name="__main__")
