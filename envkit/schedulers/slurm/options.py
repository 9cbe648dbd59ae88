"""sbatch's options, as a person types them."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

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
    "-w": "--nodelist",
    "-F": "--nodefile",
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
    # The option comes from the site file, and the user did not type it.
    is_default: bool = False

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
        if self.name == "--gres":
            return f"--gres={self.value.partition(':')[0]}"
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
    replaced = {part.setting for option in options for part in _parts_of(option)}
    parts = (part for default in defaults for part in _parts_of(default))
    return _with_one_gres([*(replace(p, is_default=True) for p in parts if p.setting not in replaced), *options])


def _parts_of(option: Option) -> list[Option]:
    """Return --gres as one option for each resource, and any other option as it is."""
    if option.name != "--gres" or "," not in option.value:
        return [option]
    return [Option.of("--gres", item) for item in option.value.split(",")]


def _with_one_gres(options: list[Option]) -> list[Option]:
    """Join all --gres options, because sbatch reads only the last. For each resource, the last count stands."""
    gres = [option for option in options if option.name == "--gres"]
    if len(gres) < 2:
        return options
    items = (item for option in gres for item in option.value.split(",") if item.lower() != "none")
    by_resource = {re.sub(r":\d+\w?$", "", item): item for item in items}
    joined = [Option.of("--gres", ",".join(by_resource.values()))] if by_resource else []
    return [*(option for option in options if option not in gres), *joined]


def _quoted(value: str) -> str:
    return f'"{value}"' if re.search(r"[\s#']", value) else value
