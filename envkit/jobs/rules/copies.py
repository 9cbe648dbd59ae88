"""What is left over when a job script, or a command in it, is made by copying another."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

from envkit.jobs.launchers.script import Launch, Script
from envkit.jobs.project import as_shown
from envkit.jobs.shell.options import find_argument
from envkit.jobs.shell.words import UNKNOWN, printable
from envkit.jobs.spelling import differ_only_in_digits
from envkit.rules import Family, Finding, Fix, Rule
from envkit.schedulers.known import SLURM

OUTPUT_SHARED = Rule(
    id="output-shared",
    family=Family.JOBS,
    severity="warning",
    meaning="Two jobs, two tasks of an array, or two runs of a program write to the same log or output folder.",
    harm="The later one overwrites the results of the earlier, or resumes from its checkpoint.",
    remedy="Give each a name of its own. In the name of a log, `%j` is the job's id.",
)
LEFT_FROM_COPY = Rule(
    id="left-from-copy",
    family=Family.JOBS,
    severity="warning",
    meaning=(
        "A line is the same as in a script of a similar name, and has the word by which that script's name differs. "
        "Or the two scripts do just the same."
    ),
    harm="The job runs the other script's model, data or program, and the results look plausible.",
    remedy="Change the line, or silence the rule if it is meant.",
)

_OUTPUT_OPTIONS = ("output_dir", "out_dir", "save_dir", "save", "save_path", "output_path", "output", "output_file")
# A line that names what a job writes, with nothing in the value that may differ from job to job.
_NAMES_AN_OUTPUT = re.compile(
    r"#SBATCH +(?:-[oe] *|--(?:output|error)[= ]+)(?P<log>(?:[^\s%$]|%[au])+)(?:\s|$)"
    r"""|(?i:(?:export +|--)?(?:out(?:put)?|save)[-_](?:dir|path|folder))[= ]+["']?(?P<folder>[\w./@+-]+)["']?\s*\\?$"""
)
_ASKS_FOR_RESOURCES = re.compile(r"#SBATCH(?! +(-[oe]|--output|--error))")
_MOST_SIBLINGS = 100
# Scripts whose names differ in more words than this are not variants of one job.
_MOST_WORDS = 3


def check_copies(script: Script) -> Iterator[Finding]:
    source = script.sources[0]
    if script.is_embedded or not script.launches:
        return
    path, own = Path(os.path.abspath(source.path)), _code_lines(source.text)
    in_folder = [pair for pair in script.project.index.scripts.items() if pair[0].parent == path.parent]
    siblings = {other: _code_lines(text) for other, text in in_folder[:_MOST_SIBLINGS] if other != path}
    for other in siblings:
        yield from _check_words_of_name(script, path, own, other, siblings)
    for text, line in own.items():
        if (output := _output_in(text)) and not output.startswith("/dev/"):
            yield from _check_output_of_sibling(script, path, output, line, own, siblings)


def _output_in(text: str) -> str | None:
    found = _NAMES_AN_OUTPUT.match(text)
    return found["log"] or found["folder"] if found else None


def _code_lines(text: str) -> dict[str, int]:
    """Return the number of each line that is not blank, a comment or a message, by its text."""
    lines = enumerate(map(str.strip, text.split("\n")), 1)
    return {line: number for number, line in lines if not re.match(r"$|#(?!SBATCH)|echo\b", line)}


def _words(text: str) -> list[str]:
    return re.findall(r"[a-z\d]+", text.lower())


def _check_words_of_name(
    script: Script, path: Path, own: dict[str, int], other: Path, siblings: dict[Path, dict[str, int]]
) -> Iterator[Finding]:
    """Report a line of train_large.sh that says "small", and is the same in train_small.sh."""
    lines, name, their_name = siblings[other], set(_words(path.stem)), set(_words(other.stem))
    ours, theirs = name - their_name, their_name - name - set(_words(script.project.index.root.name))
    if not (0 < len(ours) <= _MOST_WORDS and len(theirs) <= _MOST_WORDS and name & their_name):
        return
    different = own.keys() ^ lines.keys()
    is_same_job = all(text.startswith("#") for text in different)
    only_names_differ = all(re.match(r"#SBATCH +(-[Joe]|--(job-name|output|error))", text) for text in different)
    reads_own_name = re.search(r"\$\{?(0|BASH_SOURCE|SLURM_JOB_NAME)", script.text)
    if only_names_differ and not (theirs or reads_own_name or ours & {"copy", "old", "bak"}):
        message = f"This script does just the same as {other.name}."
        fix = Fix.say(f"add what {' and '.join(sorted(ours))} in its name stands for")
        yield script.finding(LEFT_FROM_COPY, min(script.launches[0].line, max(own.values())), "copy", message, fix)
    for text in (text for text in own if text in lines and not _ASKS_FOR_RESOURCES.match(text)):
        words = _words(re.sub(r"(?<![\w/.-])(--?[\w-]+|\w+=|\$\{?\w+)", "", text))
        for word in (word for word in sorted(theirs) if word in words and _is_telling(word) and ours.isdisjoint(words)):
            # The line follows the name of its script, if a third script has a word of its own name in that place.
            third = next((one for one in siblings if _has_own_word(one, siblings[one], text, word, name)), None)
            # The name gives one size of a model, and the script has only another.
            is_other_size = any(differ_only_in_digits(word, one) and one not in script.text.lower() for one in ours)
            if third or ((is_same_job or is_other_size) and not text.startswith("#")):
                message = f'This line has "{word}", and is the same as in {other.name}.'
                fix = Fix.say(f"make it fit {path.name}, if it was forgotten when the script was copied")
                yield script.finding(LEFT_FROM_COPY, own[text], "copy", message, fix)


def _is_telling(word: str) -> bool:
    return len(word) > 1 and not word.isdigit()


def _has_own_word(path: Path, lines: dict[str, int], text: str, word: str, common: set[str]) -> bool:
    variants = {
        re.sub(rf"(?<![a-z\d]){word}(?![a-z\d])", own, text.lower()) for own in set(_words(path.stem)) - common - {word}
    }
    return any(line.lower() in variants for line in lines)


def _check_output_of_sibling(
    script: Script, path: Path, output: str, line: int, own: dict[str, int], siblings: dict[Path, dict[str, int]]
) -> Iterator[Finding]:
    """Report an output that one or two other jobs have too, if it is named after one of them and not after this."""
    sharing = [
        other for other, lines in siblings.items() if lines.keys() != own.keys() and output in map(_output_in, lines)
    ]
    words, name = set(_words(output)), set(_words(path.stem))
    names = {other: set(_words(other.stem)) for other in sharing}
    originals = [
        other for other, theirs in names.items() if theirs & words and theirs - name <= words and name - theirs - words
    ]
    if originals and len(sharing) <= 2 and not re.search(r"(?i)resum|continu|restart|eval|test|infer", path.stem):
        message = f"{as_shown(originals[0])} writes to {output} too."
        yield script.finding(OUTPUT_SHARED, line, output, message, Fix.say("give this job's output a name of its own"))


def check_shared_outputs(script: Script) -> Iterator[Finding]:
    yield from _check_array_log(script)
    first: dict[tuple[str, str], Launch] = {}
    for launch in script.launches:
        option = find_argument(launch.options.rest, *_OUTPUT_OPTIONS)
        if not option or not option.value.text or UNKNOWN in option.value.text or not launch.target:
            continue
        earlier = first.setdefault((launch.target.text, option.value.text), launch)
        texts, earlier_texts = ([word.text for word in one.words] for one in (launch, earlier))
        is_same_loop = launch.line == earlier.line
        both_run = is_same_loop or not (launch.situation.uncertain or earlier.situation.uncertain)
        # A later command with other options may be a further step, such as the evaluation.
        has_same_options = [text for text in texts if text[:2] == "--"] == [t for t in earlier_texts if t[:2] == "--"]
        if texts != earlier_texts and both_run and has_same_options and _writes_one_result(launch, option.value.text):
            where = "Each round of the loop" if is_same_loop else f"The run on {script.describe_line(earlier.line)}"
            message = f"{where} writes to {printable(option.value.text)} too, with other settings."
            yield script.finding(OUTPUT_SHARED, launch.line, "output", message, Fix.say("give each run its own"))


def _writes_one_result(launch: Launch, output: str) -> bool:
    """Tell whether an output is that of one run, and not a folder below which the program names each run itself."""
    is_file = re.search(r"\.[a-z]{2,7}$", output)
    return bool(is_file or find_argument(launch.options.rest, "per_device_train_batch_size", "reset"))


def _check_array_log(script: Script) -> Iterator[Finding]:
    options = script.allocation.options
    if script.scheduler is SLURM and len(script.allocation.array_indexes()) > 1 and not options.get("open_mode"):
        for option in filter(None, map(options.get, ("output", "error"))):
            if not re.search(r"%\d*[ajJ]|\$|^/dev/", option.value.text):
                message = "Every task of the array writes to this one file, and each empties it when it starts."
                yield script.finding(OUTPUT_SHARED, option.line, "array", message, Fix.say("add %A_%a to the name"))
                return
