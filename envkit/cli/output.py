"""Reports go to standard output; progress and errors go to standard error."""

import contextlib
import os
import shutil
import sys
from dataclasses import replace
from typing import NoReturn

import typer

from envkit.cli.options import Format
from envkit.commands.console import Console
from envkit.redact import Redactor
from envkit.report import render
from envkit.report.as_text import render_text
from envkit.report.plain import printable
from envkit.rules import Report
from envkit.site_file import read_site

_WIDEST = 110


def progress(message: str) -> None:
    with contextlib.suppress(BrokenPipeError):
        sys.stderr.write(printable(Redactor()(message)) + "\n")


def complain(message: str) -> None:
    progress(f"envkit: {message}")


def write(text: str) -> None:
    try:
        sys.stdout.buffer.write(text.encode(sys.stdout.encoding, "backslashreplace"))
        sys.stdout.flush()
    except BrokenPipeError:
        # A reader such as `head` has closed the pipe. Discard the remaining output, so that the exit status still
        # reports the result of the checks and not the broken pipe.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def say(message: str) -> None:
    write(printable(Redactor()(message)) + "\n")


def console(*, yes: bool = False) -> Console:
    return Console(say=say, progress=progress, confirm=lambda: yes or _ask())


def _ask() -> bool:
    sys.stderr.write("Go ahead? [y/N] ")
    sys.stderr.flush()
    return sys.stdin.readline().strip().lower() in ("y", "yes")


def finish(report: Report, output_format: Format, show_all: bool = False) -> NoReturn:
    report = replace(report, help=read_site().help)
    width = min(shutil.get_terminal_size((_WIDEST, 24)).columns, _WIDEST)
    if output_format is Format.text and sys.stdout.isatty() and not os.environ.get("NO_COLOR"):
        write(_in_colour(report, width, show_all))
    else:
        write(render(report, output_format.value, show_all=show_all, width=width))
    raise typer.Exit(0 if report.ok else 1)


def _in_colour(report: Report, width: int, show_all: bool) -> str:
    lines = render_text(report, width, show_all)
    return "".join("".join(_styled(text, style) for text, style in line) + "\n" for line in lines)


def _styled(text: str, style: str) -> str:
    """Apply a style such as "bold red"."""
    words = style.split()
    colour = next((word for word in words if word not in ("bold", "dim")), None)
    return typer.style(text, fg=colour, bold="bold" in words or None, dim="dim" in words or None) if words else text
