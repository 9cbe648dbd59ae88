"""Following a script's commands through srun, containers and further shells, to the programs that they start."""

import os
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from envkit.errors import InputError
from envkit.jobs.batch.allocation import Allocation, options_of
from envkit.jobs.batch.directives import DIRECTIVE, read_directives
from envkit.jobs.launchers import programs
from envkit.jobs.launchers.names import Launcher
from envkit.jobs.launchers.script import (
    LINES_PER_FILE,
    Assignment,
    Command,
    Container,
    Launch,
    Place,
    Script,
    Spawner,
    Unfollowed,
)
from envkit.jobs.launchers.task_variables import SLURM_RANK_VARIABLES, task_variables
from envkit.jobs.project import Project, as_shown
from envkit.jobs.shell.expansion import Code, Variables
from envkit.jobs.shell.interpreter import MAX_DEPTH, MAX_STEPS, Observer, Shell, ShellCommand, Situation, TooComplex
from envkit.jobs.shell.options import Options, parse_options, parse_python_options
from envkit.jobs.shell.syntax import parse_script
from envkit.jobs.shell.words import (
    BATCH_RANK,
    HOME_FOLDER,
    SUBMIT_FOLDER,
    UNKNOWN,
    Word,
    absolute,
    printable,
)
from envkit.jobs.sources import LintedFile, read_source
from envkit.jobs.vocabulary import flags_of
from envkit.schedulers.interface import Argument
from envkit.schedulers.known import SLURM
from envkit.schedulers.slurm.command_line import read_command_line

_MAX_SCRIPTS = 20
# How often one script is interpreted again. This also ends scripts that run each other.
_MAX_REPEATS = 5
ACTIVATION_SCRIPT = re.compile(r"activate(\.sh)?$|(conda|mamba)\.sh$")
# The files of the system, and a user's start-up files, are long and say nothing about the job.
_NOT_THE_JOBS_OWN = re.compile(r"^/(etc|usr|opt)/|rc$|profile$|/(init|profile\.d|spack)/")


@dataclass(frozen=True, kw_only=True)
class Assumptions:
    """One way in which the job may be run. By default, nothing is assumed."""

    # The job inherits none of the variables for which the script has a default.
    takes_defaults: bool = False
    # The task of the job array that runs.
    array_index: int | None = None


def read_script(source: LintedFile, project: Project, assumptions: Assumptions, embedded: Word | None = None) -> Script:
    """Return the facts about a job script, or about one that is `embedded` in it. Nothing in the script is run."""
    try:
        tracer = _Tracer(source, project, embedded)
        tracer.trace(assumptions)
    except (TooComplex, RecursionError):
        cause = f"exceeds lint's limit of {MAX_DEPTH} levels of nesting or {MAX_STEPS:,} commands"
        raise InputError(source.name, cause) from None
    return tracer.script


class _Tracer:
    """Receives each command from the shell interpreter, and records what it does in `script`."""

    def __init__(self, source: LintedFile, project: Project, embedded: Word | None) -> None:
        parsed = parse_script(source.lines, first_line=1)
        if embedded:
            parsed = replace(parsed, code=Code(embedded), broken_continuations=[])
        directives = read_directives(embedded or Word.numbered(source.text), parsed.code)
        submission = directives.read(directives.active)
        self.script = Script(
            sources=[source],
            parses=[parsed],
            is_embedded=embedded is not None,
            directives=directives,
            allocation=Allocation.of_job(submission),
            project=project,
            refusals=submission.refusals,
        )
        # A scheduler runs a copy of the job script, whose path says nothing about the project.
        if not (embedded or directives.are_present):
            parsed.code.path = project.as_the_shell_has_it(source.path)
        # A login shell or an interactive shell reads the user's startup files, where `conda init` puts its setup.
        self._may_have_conda = bool(re.match(r"#!.* (-\w*[li]\b|--login)", source.text))
        self._may_have_conda |= self.script.scheduler is not SLURM
        self._observer = Observer(
            on_command=self._on_command, on_assignment=self._on_assignment, on_source=self._on_source
        )
        self._times_read: Counter[int] = Counter()
        self._place = Place(step=self.script.allocation)

    def trace(self, assumptions: Assumptions) -> None:
        script, scheduler = self.script, self.script.scheduler
        folder = HOME_FOLDER if scheduler.starts_at_home and script.is_batch_job else SUBMIT_FOLDER
        if chosen := script.allocation.options.text("chdir"):
            folder = absolute(chosen, SUBMIT_FOLDER)
        values = {"HOME": HOME_FOLDER, "PWD": folder, scheduler.submit_folder_variable: SUBMIT_FOLDER}
        if script.is_batch_job and scheduler is SLURM:
            values |= script.allocation.variables() | dict.fromkeys(SLURM_RANK_VARIABLES, BATCH_RANK)
        if assumptions.array_index is not None:
            values[scheduler.array_variable] = str(assumptions.array_index)
        variables = Variables(
            takes_defaults=assumptions.takes_defaults,
            missing_elements=script.missing_elements,
            unexported_reads=script.unexported_reads,
        )
        for name, value in values.items():
            variables.export(name, Word.at(value, 0))
        Shell(variables, self._observer).run(script.parses[0].code, Situation())

    def _on_assignment(self, name: str, value: Word) -> None:
        self.script.assignments.append(Assignment(name, value))

    def _command_of(self, in_shell: ShellCommand) -> Command:
        place = replace(self._place, origin=self._place.origin or in_shell)
        return Command(words=in_shell.words, variables=in_shell.variables.for_child(), place=place, in_shell=in_shell)

    def _on_source(self, in_shell: ShellCommand) -> Code | None:
        script, command = self.script, self._command_of(in_shell)
        script.commands.append(command)
        self._may_have_conda, path = True, command.texts[0]
        if ACTIVATION_SCRIPT.search(path):
            return None
        found = script.project.find_file(path, command.variables.folder)
        if found and not _NOT_THE_JOBS_OWN.search(str(found.path)) and (code := self._code_of(found.path, command)):
            return code
        script.has_unknown_setup = True
        if not path.endswith("rc"):
            script.sourcing_lines.append(command.line)
        return None

    def _on_command(self, in_shell: ShellCommand) -> None:
        command, words = self._command_of(in_shell), programs.with_python_assumed(in_shell.words)
        if words[0] is not in_shell.words[0] and not command.place.spawner:
            # The command starts with a word of unknown value, which lint assumes to be Python. That word could also
            # expand to "srun python", so record that the command was not fully followed.
            self._give_up(command)
        self._start(replace(command, words=words))

    def _give_up(self, command: Command, *, may_be_helper: bool = False) -> None:
        has_ended = command.place.spawner is Spawner.SRUN and not command.in_shell.situation.background
        what = "a command that is known only when the job runs" if command.name == UNKNOWN else printable(command.name)
        (self.script.other_programs if may_be_helper else self.script.unfollowed).append(
            Unfollowed(command.line, what, has_ended)
        )

    def _go_on(self, command: Command, words: Sequence[Word], place: Place | None = None) -> None:
        """Trace the program that `command` starts in its turn."""
        place = place or command.place
        if words:
            through = (*place.through, printable(os.path.basename(command.name)))
            self._start(replace(command, words=words, place=replace(place, through=through)))
        else:
            self._give_up(command)

    def _start(self, command: Command) -> None:
        self._observer.steps += 1
        self.script.commands.append(command)
        name, rest, texts = os.path.basename(command.name), command.words[1:], command.texts
        if re.search(r"\s", command.name.partition("/")[0]):
            # Several words were quoted as one, so no program of that name exists.
            self._give_up(command)
        elif name == "srun":
            self._srun(command)
        elif name in programs.MPI_LAUNCHERS:
            place = replace(command.place, spawner=Spawner.MPIRUN)
            in_task = replace(command, variables=task_variables(command.variables, Options()))
            self._go_on(in_task, programs.wrapped_command(rest), place)
        elif name in ("ssh", "pdsh"):
            self._ssh(replace(command, place=replace(command.place, spawner=Spawner.SSH)))
        elif name in programs.CONTAINER_RUNTIMES and {"exec", "run"} & set(texts[:4]):
            self._container(command, rest[min(texts.index(verb) for verb in ("exec", "run") if verb in texts) + 1 :])
        elif name in programs.SHELLS:
            self._shell(command)
        elif programs.PYTHON.fullmatch(name) or name.endswith(".py"):
            self._python(command, command.words if name.endswith(".py") else rest)
        elif name in programs.LAUNCHER_PROGRAMS:
            self._launch(command, programs.LAUNCHER_PROGRAMS[name], rest)
        elif name == "accelerate":
            if texts[:1] == ["launch"]:
                self._launch(command, Launcher.ACCELERATE, rest)
        elif name in programs.WRAPPERS or (name in programs.RUNNERS and "run" in texts[:3]):
            self._wrapper(command)
        else:
            self._other(command)

    def _srun(self, command: Command) -> None:
        words = command.words[1:]
        read, rest = read_command_line("srun", [Argument(word.text, word.line, word.is_known) for word in words])
        self.script.refusals += read.refusals
        options, inner = options_of(read), words[len(words) - len(rest) :]
        # An option that lint does not know may take the next word as its value.
        if (read.refusals or options.incomplete) and inner:
            inner = programs.wrapped_command(inner) or inner
        variables = task_variables(command.variables, options)
        step = self.script.allocation.for_step(options)
        if step.has_gpus:
            # srun sets this variable anew for a step that has GPUs.
            variables.values.pop("CUDA_VISIBLE_DEVICES", None)
        if folder := options.text("chdir"):
            variables.export("PWD", Word.at(absolute(folder, variables.folder), 0))
        place = replace(command.place, spawner=Spawner.SRUN, step=step)
        self._go_on(replace(command, variables=variables), inner, place)

    def _wrapper(self, command: Command) -> None:
        rest, variables = command.words[1:], command.variables.copy()
        inner = programs.wrapped_command(rest)
        module = next((index for index, word in enumerate(rest) if word.text in ("-m", "--module")), len(rest))
        if os.path.basename(command.name) == "uv" and module < len(rest) - len(inner):
            inner = [Word.at("python", rest[module].line), Word.at("-m", rest[module].line), *rest[module + 1 :]]
        for word in rest[: len(rest) - len(inner)]:
            if assignment := re.match(r"(\w+)=", word.text):
                variables.export(assignment[1], word[assignment.end() :])
            elif re.match(r"--(directory|chdir|cwd)\b|-C$", word.text):
                variables.export("PWD", Word.at(UNKNOWN, 0))
        if not inner:
            # The program is none that lint knows. Take it to be the first word that is not an option or a number.
            plain = (index for index, word in enumerate(rest) if not re.match(r"-|\d|\w+=|run$", word.text))
            inner = rest[next(plain, len(rest)) :]
        if inner:
            self._go_on(replace(command, variables=variables), inner)

    def _ssh(self, command: Command) -> None:
        """Trace ssh or pdsh, which join the words after the host and give them to a shell on that host."""
        options, stdin = parse_options(command.words[1:], programs.SSH_FLAGS), command.in_shell.stdin
        rest, is_pdsh = options.rest, command.name.endswith("pdsh")
        # The first word after the options is normally the host. But pdsh takes its hosts with -w, and a word of unknown
        # value among ssh's options may have been the host.
        is_program = rest and (re.search(r"[\s/]", rest[0].text) or programs.is_known_program(rest[0]))
        if not ((is_pdsh or options.incomplete) and (is_program or (len(rest) == 1 and not stdin))):
            rest = rest[1:]
        if code := Word.join(rest, " ") if rest else stdin:
            situation = command.in_shell.situation
            situation = replace(situation, in_some_tasks=situation.in_some_tasks or not is_pdsh)
            in_shell = replace(command.in_shell, situation=situation)
            remote = replace(command, in_shell=in_shell, variables=Variables(per_task=True))
            if stdin and rest and os.path.basename(rest[0].text) in programs.SHELLS:
                self._shell(replace(remote, words=rest))
            else:
                self._run_child(Code(code), (), remote)

    def _python(self, command: Command, words: Sequence[Word]) -> None:
        options = parse_python_options(words)
        module = options.rest[0].text if options.get("m") and options.rest else ""
        after_dashes = next((words[index + 1 :] for index, word in enumerate(words) if word.text == "--"), ())
        if module in programs.LAUNCHER_MODULES:
            is_legacy = module == "torch.distributed.launch"
            self._launch(command, programs.LAUNCHER_MODULES[module], options.rest[1:], is_legacy=is_legacy)
        elif after_dashes and programs.is_known_program(after_dashes[0]):
            self._go_on(command, after_dashes, replace(command.place, is_wrapped=True))
        elif module not in ("pip", "venv", "virtualenv", "ensurepip") and not options.get("V", "version"):
            self.script.launches.append(Launch(launcher=None, command=command, options=options, words=words))

    def _launch(self, command: Command, launcher: Launcher, words: Sequence[Word], *, is_legacy: bool = False) -> None:
        if launcher is Launcher.ACCELERATE and words and words[0].text == "launch":
            words = words[1:]
        options = parse_options(words, [*flags_of(launcher.value), "use_env"])
        launch = Launch(launcher=launcher, is_legacy=is_legacy, command=command, options=options, words=words)
        self.script.launches.append(launch)

    def _container(self, command: Command, words: Sequence[Word]) -> None:
        options = parse_options(words, programs.CONTAINER_FLAGS)
        # `rest` normally starts with the image. If the image is a word of unknown value, such as $IMAGE, parse_options
        # skips it, and `rest` starts with the program.
        inside = programs.wrapped_command(options.rest) if options.incomplete else options.rest[1:]
        if options.incomplete and sum(word.text == UNKNOWN for word in words[: len(words) - len(options.rest)]) == 1:
            # If the only word of unknown value stands between the last option and the program, it must be the image. It
            # then cannot expand to more options, so the list of options is complete.
            end = max((option.positions.stop for option in options.given.values()), default=0)
            options = replace(options, incomplete=words[end].text != UNKNOWN or len(inside) != len(options.rest))
        runtime, variables = os.path.basename(command.name), command.variables
        container = Container(runtime=runtime, options=options, line=command.line, command=inside)
        if options.get("e", "cleanenv", "C", "containall", "compat") or container.is_docker:
            variables = Variables(per_task=variables.per_task)
        # A --nv after the image is a mistake that has its own rule. Skip it, so that the launch is still checked.
        start = next((index for index, word in enumerate(inside) if not word.text.startswith("--nv")), 0)
        self._go_on(replace(command, variables=variables), inside[start:], replace(command.place, container=container))

    def _shell(self, command: Command) -> None:
        """Trace a shell that gets its code from -c, from a file, or from standard input."""
        words = command.words[1:]
        start = next((i for i, word in enumerate(words) if not word.text.startswith(("-", "pipefail"))), len(words))
        flags, arguments = [word.text for word in words[:start]], words[start:]
        if arguments and any(re.fullmatch(r"-[a-z]*c[a-z]*", flag) for flag in flags):
            # In `bash -c CODE NAME ARGS...`, NAME becomes $0, so the positional parameters start after it.
            self._run_child(Code(arguments[0]), arguments[2:], command)
        elif arguments and "-s" not in flags:
            in_file = replace(command, words=arguments)
            self.script.commands.append(in_file)
            self._follow_script(in_file)
        elif command.in_shell.stdin:
            self._run_child(Code(command.in_shell.stdin), arguments, command)

    def _run_child(self, code: Code, arguments: Sequence[Word], command: Command) -> None:
        """Interpret code in a new shell."""
        variables = command.variables.copy()
        variables.values["@"] = list(arguments)
        if self.script.has_unknown_setup:
            variables.unset.clear()
        outer, self._place = self._place, command.place
        Shell(variables, self._observer).run(code, command.in_shell.situation)
        self._place = outer

    def _follow_script(self, command: Command) -> None:
        """Trace the shell script that a command names, if it is there."""
        found = self.script.project.find_file(command.name, command.variables.folder)
        written = self.script.written_text(command.name)
        if code := Code(written) if written and written.text else found and self._code_of(found.path, command):
            self._run_child(code, command.words[1:], command)
        else:
            self._unknown_program(command)

    def _code_of(self, path: Path, command: Command) -> Code | None:
        """Return the code of another script. Return None if it cannot be read, or may be running already."""
        script = self.script
        read = [source.path.resolve() for source in script.sources]
        if path.resolve() in read:
            index = read.index(path.resolve())
            self._times_read[index] += 1
            is_running = index in (0, command.line // LINES_PER_FILE)
            return None if is_running or self._times_read[index] > _MAX_REPEATS else script.parses[index].code
        try:
            source = read_source(as_shown(path))
        except InputError:
            return None
        if len(read) >= _MAX_SCRIPTS or re.match(r"#!(?!.*\b(ba|z|k|da)?sh\b)", source.text):
            return None
        script.parses.append(parse_script(source.lines, first_line=len(read) * LINES_PER_FILE + 1))
        script.parses[-1].code.path = script.project.as_the_shell_has_it(path)
        script.sources.append(source)
        return script.parses[-1].code

    def _other(self, command: Command) -> None:
        """Record the effect of a command that is neither a launcher nor a wrapper that lint knows."""
        script, name, texts, stdin = self.script, command.name, command.texts, command.in_shell.stdin
        base = os.path.basename(name)
        text = stdin or (command.words[-1] if name in ("echo", "printf") else None)
        if text and DIRECTIVE.search(text.text) and "\n" in text.text.strip():
            if text not in script.embedded_jobs and max(text.lines) < LINES_PER_FILE:
                script.embedded_jobs.append(text)
        elif (name in ("cat", "tee", "echo") and command.in_shell.outputs) or (name == "tee" and stdin):
            self._write(command)
        elif name in ("module", "ml", "spack") or (name == "eval" and not self._may_be_a_launch(command)):
            if texts and texts[0] not in ("purge", "list"):
                self._may_have_conda = script.has_unknown_setup = True
        elif base in programs.RUNNERS:
            # A shell that ssh starts reads the user's .bashrc, which may set conda up.
            may_work = self._may_have_conda or command.in_shell.situation.uncertain
            if texts[:1] == ["activate"] and not may_work and command.place.spawner is not Spawner.SSH:
                script.uninitialized_conda_line = script.uninitialized_conda_line or command.line
        elif base == "ray" and "submit" in texts:
            # Ray decides where the program runs and with which GPUs. The program itself can still be checked.
            self._give_up(command)
            if "--" in texts[:-1]:
                self._go_on(command, command.words[texts.index("--") + 2 :], replace(command.place, is_wrapped=True))
        elif base in programs.SUBMITTERS | programs.EVALUATORS:
            # Beside its training, a job often submits its successor, or scores its model.
            self._give_up(command, may_be_helper=True)
        elif name == "eval":
            self._may_have_conda = script.has_unknown_setup = True
            self._give_up(command)
        elif not programs.is_utility(command.words) and not name.startswith("-"):
            (self._follow_script if "/" in name or "." in name else self._unknown_program)(command)

    def _write(self, command: Command) -> None:
        """Record the text that cat, tee or echo writes to a file."""
        in_shell, written = command.in_shell, self.script.written_files
        text = Word.join(command.words[1:], " ") if command.name == "echo" else in_shell.stdin
        for path in [*in_shell.outputs, *command.words[1:]][:1]:
            # Only a file that one command writes whole is known.
            is_appended = re.search(r">>|\btee +-a", self.script.excerpt(path.line) + self.script.excerpt(command.line))
            name = os.path.normpath(path.text)
            written[name] = text if text and not is_appended and name not in written else Word()

    def _may_be_a_launch(self, command: Command) -> bool:
        """Tell `eval "$COMMAND"` from `eval "$(conda shell.bash hook)"`, which only sets the shell up."""
        return not re.search(r"\$\(|`|setup|hook|init", self.script.excerpt(command.line))

    def _unknown_program(self, command: Command) -> None:
        """Trace a program that lint cannot read. If a command follows among its arguments, it is a wrapper."""
        rest = command.words[1:]
        start = next((index for index, word in enumerate(rest) if programs.is_known_program(word)), None)
        if start is not None and rest[start + 1 :]:
            self._go_on(command, rest[start:], replace(command.place, is_wrapped=True))
        elif len(rest) == 1 and re.search(r"\s", rest[0].text) and re.search(r"\bpython|\btorchrun", rest[0].text):
            self._run_child(Code(rest[0]), (), replace(command, place=replace(command.place, is_wrapped=True)))
        else:
            # Beside a launch that lint understands, a command with few arguments is taken to be a helper.
            options = [text for text in command.texts if re.match(r"--?[A-Za-z]|[\w.]+=|.*\.(py|ya?ml)$", text)]
            is_script = command.name.endswith((".sh", ".bash", ".slurm", ".sbatch"))
            may_train = command.place.spawner or is_script or len(options) > 2 or any("." in text for text in options)
            self._give_up(command, may_be_helper=not may_train and not re.search(r"train|tune", command.name))
