"""sbatch's options, as a person types them."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from envkit.errors import EnvkitError

_LONG_NAMES = {
    "-A": "--account",
    "-c": "--cpus-per-task",
    "-C": "--constraint",
    "-e": "--error",
    "-G": "--gpus",
    "-J": "--job-name",
    "-n": "--ntasks",
    "-N": "--nodes",
    "-o": "--output",
    "-p": "--partition",
    "-q": "--qos",
    "-t": "--time",
    "--tasks-per-node": "--ntasks-per-node",
}
GPU_OPTIONS = ("--gpus-per-node", "--gres", "--gpus-per-task", "--gpus")
CPU_OPTIONS = ("--cpus-per-task", "--cpus-per-gpu")
MEMORY_OPTIONS = ("--mem", "--mem-per-cpu", "--mem-per-gpu")
# A type may start with a digit, as the MIG profile 1g.5gb does.
_GPUS = re.compile(r"(?:(?P<type>[\w.-]*[A-Za-z][\w.-]*)(?::|$))?(?P<count>\d{1,5})?")
_GPUS_IN_GRES = re.compile(r"(?:gres[:/])?gpu(?::(.*))?")


@dataclass(frozen=True)
class Option:
    # The long name, with its dashes.
    name: str
    value: str
    # The option as it was typed, quoted for an #SBATCH line.
    text: str

    @classmethod
    def of(cls, name: str, value: object) -> "Option":
        return cls(name, str(value), f"{name}={value}")

    @property
    def number(self) -> int:
        if not re.fullmatch(r"[1-9]\d{0,6}", self.value):
            raise EnvkitError(f"{self.name} takes a number from 1, not '{self.value}'")
        return int(self.value)

    @property
    def gpus(self) -> list[tuple[str | None, int]]:
        """Each type of GPU that the option asks for, with its count. Other options ask for none."""
        if self.name not in GPU_OPTIONS:
            return []
        requests = self.value.split(",")
        if self.name == "--gres":
            requests = [found[1] or "1" for item in requests if (found := _GPUS_IN_GRES.fullmatch(item))]
        parsed = [_GPUS.fullmatch(request) if request else None for request in requests]
        if not all(parsed):
            raise EnvkitError(f"{self.name} takes a count, or a type and a count such as a100:4, not '{self.value}'")
        return [(found["type"], int(found["count"] or 1)) for found in parsed if found]

    @property
    def gpu_count(self) -> int:
        return sum(count for _, count in self.gpus)

    @property
    def setting(self) -> str:
        """A name that is equal for options that exclude each other, such as --mem and --mem-per-gpu."""
        if self.gpus:
            return GPU_OPTIONS[0]
        return next((group[0] for group in (CPU_OPTIONS, MEMORY_OPTIONS) if self.name in group), self.name)


def parse_options(words: Sequence[str]) -> list[Option]:
    """Return each option together with its value. A word that is no option belongs to the option before it."""
    options: list[Option] = []
    takes_value = False
    for word in words:
        if re.search(r"""[\x00-\x1f"\\$]""", word):
            raise EnvkitError(f"an #SBATCH line cannot hold {word!r}: it has a quote, a backslash, a $ or a line break")
        if word.startswith("-"):
            name, separator, value = word.partition("=") if word.startswith("--") else (word[:2], "", word[2:])
            options.append(Option(_LONG_NAMES.get(name, name), value, name + separator + _quoted(value)))
            takes_value = not (separator or value)
        elif takes_value:
            last = options.pop()
            separator = "=" if last.text.startswith("--") else " "
            options.append(Option(last.name, word, last.text + separator + _quoted(word)))
            takes_value = False
        else:
            raise EnvkitError(f"'{word}' is not an option. Put the command after --, as in: envkit sbatch -- train.py")
    return options


def with_defaults(options: Sequence[Option], defaults: Sequence[Option]) -> list[Option]:
    """Return the options, after those of the defaults that they do not replace."""
    replaced = {option.setting for option in options}
    return [*(default for default in defaults if default.setting not in replaced), *options]


def _quoted(value: str) -> str:
    return f'"{value}"' if re.search(r"[\s#']", value) else value
