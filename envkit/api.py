"""The checking commands as functions. Each returns a `Report`, or raises `EnvkitError`.

`snapshot` returns a `Snapshot` instead, and `report` the Markdown text.

With no `prefix` or `name`, the target is the environment of the Python that calls them.
"""

from envkit.commands.diff import diff
from envkit.commands.doctor import doctor
from envkit.commands.explain import explain
from envkit.commands.hang import hang
from envkit.commands.lint import lint
from envkit.commands.report import report
from envkit.commands.smoke import smoke
from envkit.commands.snapshot import snapshot
from envkit.commands.verify import verify
from envkit.smoke.deeper import Deeper

__all__ = ["Deeper", "diff", "doctor", "explain", "hang", "lint", "report", "smoke", "snapshot", "verify"]
