"""What the solvers of one `envkit lock` share."""

import contextlib
import os
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from rattler import Gateway

from envkit.build.fetch.cache import SOLVERS, Cache
from envkit.build.fetch.channels import open_gateway
from envkit.build.fetch.pip_settings import pip_settings


@dataclass(frozen=True, kw_only=True)
class Workspace:
    cache: Cache
    # A folder that is deleted afterwards.
    scratch: Path
    progress: Callable[[str], None]
    # pip takes a while to start, so it is asked while the spec and the lock are read.
    pip_settings: Future[dict[str, str]]

    @cached_property
    def gateway(self) -> Gateway:
        return open_gateway(self.cache)

    def kept(self, name: str) -> Path:
        """Return a folder that later locks use again."""
        return self.cache.writable(f"{SOLVERS}/{name}")

    def new_folder(self) -> Path:
        return Path(tempfile.mkdtemp(dir=self.scratch))


@contextlib.contextmanager
def open_workspace(progress: Callable[[str], None]) -> Iterator[Workspace]:
    started = time.time()
    with ThreadPoolExecutor(1) as pool, Cache() as cache, cache.scratch() as scratch:
        try:
            yield Workspace(cache=cache, scratch=scratch, progress=progress, pip_settings=pool.submit(pip_settings))
        except (KeyboardInterrupt, SystemExit):
            _remove_unfinished(cache.folder / SOLVERS / "uv", started)
            raise


def _remove_unfinished(uv_cache: Path, since: float) -> None:
    """Delete the temporary files of a uv that was interrupted. uv does not do so itself."""
    for path in [*uv_cache.glob(".tmp*"), *uv_cache.glob("*/.tmp*")]:
        with contextlib.suppress(OSError):
            if path.lstat().st_mtime >= since:
                shutil.rmtree(path) if path.is_dir() else os.unlink(path)
