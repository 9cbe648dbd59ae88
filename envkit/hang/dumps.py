"""Finding the flight recorder's dumps among a job's files, and reading them."""

import json
import os
import re
import sys
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import msgspec

from envkit import process, python_settings
from envkit.errors import InputError
from envkit.files import read_head
from envkit.hang.dump_file import Dump
from envkit.parallel import CORES

MAX_DUMPS = 200_000
# torch puts the rank at the end of the name.
_NAME = re.compile(r"(.*?)(\d{1,7})(\.pkl|\.pickle|\.json)?")
_USUAL_NAME = re.compile(r"trace|dump|flight|(?<![a-z])fr(?![a-z])", re.IGNORECASE)
_PICKLE = re.compile(rb"\x80[\x02-\x05]|\(?[cd][\w.]+\n")
_FIRST_KEYS = re.compile(rb"pg_config|pg_status|collective_seq_id|(nccl|comm_lib)_version")
_SECONDS_PER_FILE = 5
_BOOTSTRAP = "import sys; sys.path[0] = sys.argv.pop(1); from envkit.hang.dump_file import *; main(Path(sys.argv[1]))"


def find_dumps(paths: Sequence[Path]) -> dict[int, Path]:
    """Return the dumps among the files and inside the folders, by rank. Of several sets, return the newest."""
    sets: dict[tuple[Path, str], dict[int, Path]] = {}
    for path in paths:
        files = [path] if os.path.isfile(path) else []
        for parent, folders, names in os.walk(path):
            folders[:] = [name for name in folders if not name.startswith(".")]
            files += [Path(parent, name) for name in names]
            if len(files) > MAX_DUMPS:
                raise InputError(path, f"holds more than the limit of {MAX_DUMPS:,} files")
        for file in files:
            if name := _NAME.fullmatch(file.name):
                sets.setdefault((file.parent, name[1]), {})[int(name[2])] = file
    found = [
        files for (_, start), files in sets.items() if any(_is_dump(file, start) for file in list(files.values())[:8])
    ]
    return max(found, key=lambda files: max(map(os.path.getmtime, files.values())), default={})


def _is_dump(path: Path, start: str) -> bool:
    head = read_head(path, 2**12) if os.path.isfile(path) else b""
    if _PICKLE.match(head):
        return bool(_USUAL_NAME.search(start) or _FIRST_KEYS.search(head))
    return head.startswith(b"{") and bool(_FIRST_KEYS.search(head))


def read_dumps(files: dict[int, Path]) -> tuple[dict[int, Dump], dict[int, str]]:
    """Return the dumps, and why each of the others cannot be read. Raise InputError for one that names code."""
    ranks = sorted(files)
    count = min(CORES, 8, len(ranks) // 100 + 1)
    with ThreadPoolExecutor(count) as pool:
        shares = [ranks[start::count] for start in range(count)]
        results = pool.map(lambda share: zip(share, _read([files[rank] for rank in share]), strict=True), shares)
        read = dict(sorted(pair for share in results for pair in share))
    faults = {rank: result for rank, result in read.items() if isinstance(result, str)}
    for rank, cause in faults.items():
        # A rank that was killed while it wrote leaves half a file. That is a part of the story, and not bad input.
        if "names the code" in cause or len(faults) == len(read):
            raise InputError(files[rank], f"is not a dump of the flight recorder: {cause}")
    return {rank: result for rank, result in read.items() if isinstance(result, Dump)}, faults


def _read(paths: Sequence[Path]) -> list[Dump | str]:
    with tempfile.TemporaryDirectory(prefix="envkit-") as folder:
        listing, answers = Path(folder, "files.json"), Path(folder, "files.out")
        listing.write_text(json.dumps([os.path.abspath(path) for path in paths]))
        answers.touch()
        command: list[str | Path] = [sys.executable, "-E", "-c", _BOOTSTRAP, Path(__file__).parents[2], listing]
        outcome = process.run(command, timeout=10 + _SECONDS_PER_FILE * len(paths), env=python_settings.hidden())
        results: list[Dump | str] = msgspec.json.Decoder(Dump | str).decode_lines(answers.read_bytes())
    if len(results) < len(paths):
        raise InputError(paths[len(results)], f"is not a dump of the flight recorder: its reader {outcome.ending}")
    return results
