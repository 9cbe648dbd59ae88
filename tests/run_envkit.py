"""envkit from this checkout, installed or not. Run with -E, it is as deaf to PYTHONPATH as the installed one."""

import os
import runpy
import sys
from pathlib import Path

sys.path[0] = str(Path(__file__).parent.parent)
# Last, for a machine where envkit's own dependencies are only there.
sys.path += filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
runpy.run_module("envkit", run_name="__main__")
