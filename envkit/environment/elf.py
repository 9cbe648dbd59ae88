"""What an ELF file needs and offers. pyelftools is slow to import, so only the rules that need it import this."""

import os
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path

from elftools.common.exceptions import ELFError
from elftools.elf.dynamic import DynamicSegment
from elftools.elf.elffile import ELFFile
from elftools.elf.sections import SymbolTableSection

from envkit.environment.loader import Trace


def all_needed_by(trace: Trace, path: str) -> Iterator[str]:
    """Yield the names of all libraries that a file needs, directly or indirectly. The direct ones come first."""
    names: set[str] = set()
    files = [path]
    for file in files:
        new = [name for name in needed_by(file) if name not in names]
        yield from new
        names.update(new)
        files += [trace.loaded[name] for name in new if name in trace.loaded]


def machine_of(path: str | Path) -> str | None:
    """Return the CPU that an ELF file was built for, such as "AArch64", or None if the file cannot be read."""
    try:
        with open(path, "rb") as stream:
            return str(ELFFile(stream).get_machine_arch())
    except (OSError, ValueError, ELFError):
        return None


def constant_data(path: str) -> str:
    """Return a library's constants as text. libnccl's are 200 kB in a file of 400 MB, so the rest is not read."""
    try:
        with open(path, "rb") as stream:
            section = ELFFile(stream).get_section_by_name(".rodata")
            return str(section.data().decode("latin-1")) if section else ""
    except (OSError, ValueError, ELFError):
        return ""


def exported_names(path: str) -> list[str]:
    """Return the symbols that a library defines for others, or none if it cannot be read."""
    try:
        with open(path, "rb") as stream:
            tables = (table for table in ELFFile(stream).iter_sections() if isinstance(table, SymbolTableSection))
            symbols = (symbol for table in tables if table.name == ".dynsym" for symbol in table.iter_symbols())
            return [symbol.name for symbol in symbols if symbol["st_shndx"] != "SHN_UNDEF"]
    except (OSError, ValueError, ELFError):
        return []


def run_paths(path: str) -> list[tuple[int, bytes]]:
    """Return each DT_RPATH and DT_RUNPATH of an ELF file, with the offset of its text in the file."""
    try:
        with open(path, "rb") as stream:
            starts = []
            for segment in (s for s in ELFFile(stream).iter_segments("PT_DYNAMIC") if isinstance(s, DynamicSegment)):
                _, table = segment.get_table_offset("DT_STRTAB")
                tags = (tag for tag in segment.iter_tags() if tag["d_tag"] in ("DT_RPATH", "DT_RUNPATH"))
                starts += [table + tag["d_val"] for tag in tags] if table else []
            return [(start, os.pread(stream.fileno(), 2**16, start).partition(b"\0")[0]) for start in starts]
    except (OSError, ValueError, ELFError):
        return []


def needed_by(path: str) -> tuple[str, ...]:
    """Return the DT_NEEDED names of an ELF file, or none if the file cannot be read."""
    try:
        status = os.stat(path)
    except OSError:
        return ()
    return _needed_by(path, (status.st_ino, status.st_ctime_ns))


@lru_cache(maxsize=4096)
def _needed_by(path: str, identity: tuple[int, int]) -> tuple[str, ...]:
    """Read the DT_NEEDED names. `identity` is only part of the cache key, so that a changed file is read again."""
    try:
        with open(path, "rb") as stream:
            segments = [s for s in ELFFile(stream).iter_segments("PT_DYNAMIC") if isinstance(s, DynamicSegment)]
            return tuple(vars(tag)["needed"] for segment in segments for tag in segment.iter_tags("DT_NEEDED"))
    except (OSError, ValueError, ELFError):
        return ()
