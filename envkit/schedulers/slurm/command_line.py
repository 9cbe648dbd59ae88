"""Reading the options of sbatch and srun as their getopt_long does.

The tables follow src/common/slurm_opt.c of Slurm 26.05. In them, `N|nodes=` has a short form and needs a value, and
`exclusive?` takes a value only if it is attached.
"""

import difflib
import re
from collections.abc import Iterator, Sequence
from functools import cache
from typing import Literal, NamedTuple

from envkit.schedulers.interface import Argument, Refusal, Setting, Submission
from envkit.schedulers.slurm.values import wanted_instead

Command = Literal["sbatch", "srun"]
_COMMON = """
    A|account= acctg-freq= bbf= b|begin= bb= cluster-constraint= D|chdir= M|clusters= cluster= comment= C|constraint=
    container= contiguous S|core-spec= cores-per-socket= cpu-freq= cpus-per-gpu= c|cpus-per-task= deadline= delay-boot=
    d|dependency= m|distribution= e|error= x|exclude= exclusive? export= B|extra-node-info= gpu-bind= gpu-freq= G|gpus=
    gpus-per-node= gpus-per-socket= gpus-per-task= gres= gres-flags= h|help hint= H|hold i|input= J|job-name=
    L|licenses= mail-type= mail-user= mcs-label= mem= mem-bind= mem-per-cpu= mem-per-gpu= mincpus= network= nice?
    k|no-kill? F|nodefile= w|nodelist= N|nodes= n|ntasks= ntasks-per-core= ntasks-per-node= ntasks-per-socket=
    ntasks-per-tres= ntasks-per-gpu= open-mode= o|output= O|overcommit s|oversubscribe parsable p|partition= prefer=
    priority= profile= propagate? q|qos= Q|quiet reboot reservation= signal= sockets-per-node= spread-job switches=
    tasks-per-node= test-only thread-spec= threads-per-core= t|time= time-min= tmp= use-min-nodes usage v|verbose
    V|version wckey=
"""
_OWN = {
    "sbatch": """a|array= batch= export-file= get-user-env? gid= ignore-pbs kill-on-invalid-dep= no-requeue requeue?
        uid= W|wait wait-all-nodes= wrap=""",
    "srun": """accel-bind= bcast? bcast-exclude= compress? cpu-bind= cpu_bind= X|disable-status epilog= exact
        I|immediate? jobid= K|kill-on-bad-exit? l|label T|threads= mpi= msg-timeout= multi-prog Z|no-allocate overlap?
        pack-group= het-group= E|preserve-env prolog= pty? quit-on-interrupt r|relative= send-libs? slurmd-debug=
        task-epilog= task-prolog= u|unbuffered W|wait= whole x11?""",
}
# Options that only some releases have, and those of widespread plugins such as pyxis. They are accepted only when
# written in full, and they make no abbreviation ambiguous.
_OF_SOME_SITES = """
    consolidate-segments container-id= runtime= extra= tres-bind= tres-per-task= oom-kill-step? mem-update= resources=
    resv-ports? segment= spread-segments stepmgr external external-launcher? async treewidth= ignore-signals=
    wait-for-children interactive power= workdir= x11? environment= uenv= view= module= container-image=
    container-mounts= container-workdir= container-name= container-save= container-env= container-mount-home
    no-container-mount-home container-remap-root no-container-remap-root container-entrypoint no-container-entrypoint
    container-entrypoint-log container-writable container-readonly image= volume=
"""
_SAME_AS = {"tasks-per-node": "ntasks-per-node", "cluster": "clusters", "workdir": "chdir"}
_EXCLUDE_EACH_OTHER = ("mem", "mem-per-cpu", "mem-per-gpu")
_ENTRY = re.compile(r"(?:(\w)\|)?([\w-]+)([=?]?)")


class _Option(NamedTuple):
    letter: str
    name: str
    # "=" if the option needs a value, "?" if it may have an attached one, and "" if it takes none.
    value: str


@cache
def _table(text: str) -> dict[str, _Option]:
    return {entry[1]: _Option(*entry) for entry in _ENTRY.findall(text)}


def read_command_line(command: Command, arguments: Sequence[Argument]) -> tuple[Submission, list[Argument]]:
    """Read options up to the first word that is not one. Return them, and the words from that one on."""
    reader = _Reader(command, arguments)
    reader.read()
    return reader.submission, reader.waiting


class _Reader:
    def __init__(self, command: Command, arguments: Sequence[Argument]) -> None:
        self._command = command
        self._options = _table(_COMMON + _OWN[command])
        self.waiting = list(arguments)
        self.submission = Submission()
        self._is_judging = True

    def read(self) -> None:
        while self.waiting:
            word = self.waiting[0]
            if word.text.startswith("-") and word.text != "-":
                del self.waiting[0]
                if word.text == "--":
                    break
                (self._read_long if word.text.startswith("--") else self._read_short)(word)
            elif not word.is_known and len(word.text) == 1 and self.waiting[1:]:
                # A whole word that is filled in later may be any number of further options.
                del self.waiting[0]
                self.submission.has_counts = False
                # For srun it may also be the program, and the options after it are then the program's.
                self._is_judging = self._command == "sbatch"
            else:
                break
        self.submission.refusals += self._conflicts()

    def _read_long(self, word: Argument) -> None:
        name, equals, attached = word.text[2:].partition("=")
        exact = self._options.get(name) or _table(_OF_SOME_SITES).get(name)
        matches = [exact] if exact else [option for option in self._options.values() if option.name.startswith(name)]
        if len(matches) == 1:
            self._take_value(word, matches[0], attached if equals else None)
            return
        if re.fullmatch(r"[\w-]+", name):
            self._refuse_name(word, name, [option.name for option in matches])
        # The option may belong to a plugin. In a directive, a word that follows it on its line can only be its value.
        if self._command == "sbatch" and not equals and self._has_value_on_line(word):
            del self.waiting[0]

    def _refuse_name(self, word: Argument, name: str, candidates: list[str]) -> None:
        spelling = name.lower().replace("_", "-")
        # A plugin may add any option, so only a near miss of a real one is certainly wrong.
        similar = difflib.get_close_matches(spelling, candidates or self._options, 1, cutoff=0 if candidates else 0.85)
        if candidates:
            message = f"{self._command} refuses --{name}, because several of its options start like that."
        elif similar:
            message = f"{self._command} has no option --{name}."
        else:
            message = f"{self._command} has no option --{name}, unless a plugin of the site adds it."
        similar = similar or difflib.get_close_matches(spelling, self._options, 1)
        fix = f"write --{similar[0]}" if similar else f"remove it, if `{self._command} --help` does not list it"
        self._refuse(word, f"--{name}", message, fix, is_certain="plugin" not in message)

    def _read_short(self, word: Argument) -> None:
        name = word.text[1:].partition("=")[0]
        if len(name) > 2 and name in self._options:
            message = f"With one dash, {self._command} reads -{name} as the option -{name[0]}."
            # These still run, with the rest of the name as a part of their value.
            self._refuse(word, f"-{name}", message, f"write --{name}", is_certain=name not in ("output", "error"))
            self.waiting.insert(0, word._replace(text=f"-{word.text}"))
            return
        for index, letter in enumerate(word.text[1:], 2):
            option = next((option for option in self._options.values() if option.letter == letter), None)
            if not option:
                if word.is_known:
                    fix = f"correct it; `{self._command} --help` lists the options"
                    self._refuse(word, f"-{letter}", f"{self._command} has no option -{letter}.", fix)
                if self._command == "sbatch" and self._has_value_on_line(word):
                    del self.waiting[0]
                return
            self._take_value(word, option, (word.text[index:] or None) if option.value else None)
            if option.value:
                return

    def _take_value(self, word: Argument, option: _Option, attached: str | None) -> None:
        name, value = f"--{option.name}", word._replace(text=attached or "")
        if attached is not None and not option.value:
            self._refuse(word, name, f"{self._command} refuses a value for {name}.", f"write {name} alone")
        elif attached is None and option.value == "=":
            if not self.waiting or (self._command == "sbatch" and self.waiting[0].line != word.line):
                effect = "takes the next directive as its value" if self.waiting else "refuses it"
                self._refuse(word, name, f"{name} has no value, so {self._command} {effect}.", "give it a value")
                return
            value = self.waiting.pop(0)
        setting = Setting(_SAME_AS.get(option.name, option.name), value.text, word.line)
        self.submission.settings.append(setting)
        if value.is_known and (wanted := wanted_instead(setting.name, value.text)):
            self._refuse(word, name, f"{self._command} refuses '{value.text}' for {name}.", f"give {wanted}")

    def _has_value_on_line(self, word: Argument) -> bool:
        return any(other.line == word.line and not other.text.startswith("-") for other in self.waiting[:1])

    def _conflicts(self) -> Iterator[Refusal]:
        given = {setting.name: setting for setting in self.submission.settings if setting.name in _EXCLUDE_EACH_OTHER}
        if len(given) > 1:
            first, *_, last = given.values()
            message = f"{self._command} refuses --{last.name} together with --{first.name}."
            yield Refusal(line=last.line, option=f"--{last.name}", message=message, fix="keep only one of them")

    def _refuse(self, word: Argument, option: str, message: str, fix: str, *, is_certain: bool = True) -> None:
        if self._is_judging:
            refusal = Refusal(line=word.line, option=option, message=message, fix=fix, is_certain=is_certain)
            self.submission.refusals.append(refusal)
