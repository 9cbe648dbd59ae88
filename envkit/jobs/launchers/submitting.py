"""Reading an `sbatch` command with which a script submits another job."""

from collections.abc import Sequence
from typing import NamedTuple

from envkit.jobs.batch.allocation import options_of
from envkit.jobs.launchers.script import Command
from envkit.jobs.shell.options import Options
from envkit.jobs.shell.words import Word
from envkit.schedulers.interface import Argument, Refusal
from envkit.schedulers.slurm.command_line import read_command_line


class SubmittedJob(NamedTuple):
    options: Options
    refusals: list[Refusal]
    # The path of the job script. None if it is not certain which word that is, or if sbatch gets the script's text.
    job: Word | None
    arguments: Sequence[Word]


def submission_of(command: Command) -> SubmittedJob:
    words = command.words[1:]
    # In a directive, an option's value must stand on the option's line. A command is one line, however it is wrapped.
    read, rest = read_command_line("sbatch", [Argument(word.text, command.line, word.is_known) for word in words])
    options, after = options_of(read), words[len(words) - len(rest) :]
    if options.incomplete or read.refusals or options.get("wrap") or not after:
        # After a word of unknown value, the options may be those of the job script.
        return SubmittedJob(options, [] if options.incomplete else read.refusals, None, ())
    return SubmittedJob(options, [], after[0], after[1:])
