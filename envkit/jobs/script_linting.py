"""Checking one job script, together with the programs and configs that it names."""

import logging
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from envkit.jobs.configs.accelerate import read_accelerate_config
from envkit.jobs.configs.deepspeed import read_deepspeed_config
from envkit.jobs.configs.hostfile import read_hosts
from envkit.jobs.configs.model import Config
from envkit.jobs.environments import Environments, may_add_modules
from envkit.jobs.installed import Installed
from envkit.jobs.kinds import FileKind, kind_of
from envkit.jobs.launchers.names import Launcher
from envkit.jobs.launchers.script import Launch, Script
from envkit.jobs.launchers.summary import describe_launches, why_not_understood
from envkit.jobs.launchers.topology import Topology, topology_of
from envkit.jobs.launchers.tracing import Assumptions, read_script
from envkit.jobs.launchers.variable_use import VariableUse
from envkit.jobs.programs.parameters import Unreadable
from envkit.jobs.programs.reading import Program, ProgramReader, find_program
from envkit.jobs.project import Project, as_shown
from envkit.jobs.results import Results
from envkit.jobs.rules import shell_code
from envkit.jobs.rules.accelerate_config import check_accelerate
from envkit.jobs.rules.accelerate_launch import check_accelerate_launch, deepspeed_file_of_accelerate
from envkit.jobs.rules.arguments import (
    check_argument_count,
    check_argument_text,
    check_launcher_arguments,
    check_program_arguments,
)
from envkit.jobs.rules.batch_size import DS_BATCH_SIZE_MISMATCH, check_batch_size_of_launch
from envkit.jobs.rules.containers import check_container
from envkit.jobs.rules.context import LaunchContext
from envkit.jobs.rules.copies import check_copies, check_shared_outputs
from envkit.jobs.rules.deepspeed_config import check_deepspeed
from envkit.jobs.rules.deepspeed_syntax import check_strict_json
from envkit.jobs.rules.directives import check_directives
from envkit.jobs.rules.hostfile import check_hostfile
from envkit.jobs.rules.hydra import check_overrides, hydra_settings
from envkit.jobs.rules.lightning import check_lightning
from envkit.jobs.rules.main_address import check_main_address
from envkit.jobs.rules.misused_variables import (
    check_array_job,
    check_array_range,
    check_misused_variables,
    check_variables_for_program,
)
from envkit.jobs.rules.node_ranks import check_node_ranks
from envkit.jobs.rules.option_names import check_option_names, check_option_values
from envkit.jobs.rules.paths import check_paths
from envkit.jobs.rules.plain_python import check_plain_python
from envkit.jobs.rules.precision import check_bf16
from envkit.jobs.rules.program import check_compiles, check_imports, check_own_imports
from envkit.jobs.rules.rank_counts import check_chosen_gpus, check_cpus, check_model_parallelism, check_rank_counts
from envkit.jobs.rules.rendezvous import check_port, check_rendezvous
from envkit.jobs.rules.resources import check_array, check_resources
from envkit.jobs.rules.setup_commands import check_setup
from envkit.jobs.rules.siblings import check_against_siblings
from envkit.jobs.rules.slips import check_slips
from envkit.jobs.rules.strict_mode import check_strict_mode
from envkit.jobs.rules.submissions import check_submissions
from envkit.jobs.rules.tool_commands import check_tool_commands
from envkit.jobs.rules.trainer_flags import check_flags_against_config, check_precision_flags
from envkit.jobs.rules.unset_variables import check_required_variables, check_unset_variables
from envkit.jobs.rules.variables import check_variables
from envkit.jobs.shell.bash_check import NotChecked
from envkit.jobs.shell.options import Option, find_argument
from envkit.jobs.shell.words import UNKNOWN, Word, printable
from envkit.jobs.sources import LintedFile, read_source
from envkit.rules import Check, Finding, Severity
from envkit.rules.model import status_of
from envkit.wording import first_few

logger = logging.getLogger(__name__)
# A loop may start the same command very often. Only this many launches of a script are checked.
_MAX_LAUNCHES = 200
_MAX_EMBEDDED_JOBS = 5


@dataclass(frozen=True, kw_only=True)
class Run:
    """What the scripts of one run of `lint` share."""

    results: Results
    environments: Environments
    programs: ProgramReader
    # With several scripts in a report, each check says which one it is about.
    has_several_scripts: bool


def check_script(run: Run, source: LintedFile, project: Project) -> None:
    """Check a script, and the job scripts that it holds as here-documents."""
    readings = _check_job(run, source, project)
    for reading in readings[:2]:
        for job in reading.script.embedded_jobs[:_MAX_EMBEDDED_JOBS]:
            _check_job(run, source, project, job, is_assumed=reading is not readings[0])


def _check_job(
    run: Run, source: LintedFile, project: Project, embedded: Word | None = None, *, is_assumed: bool = False
) -> list["_Reading"]:
    """Check a job as it is written, and then as it runs under the likeliest assumptions.

    What holds only under an assumption is a warning. `is_assumed` says that the job's very text depends on one.
    """
    script = read_script(source, project, Assumptions(), embedded)
    readings = [_Reading(run, script, is_assumed=is_assumed)]
    readings[0].check_text()
    readings[0].check_commands()
    has_choices = any(sign in script.text for sign in (":-", ":=", "if ", "case "))
    indexes: list[int | None] = [*script.allocation.array_indexes()]
    for index in indexes or ([None] if has_choices else []):
        assumed = read_script(source, project, Assumptions(takes_defaults=True, array_index=index), embedded)
        readings.append(_Reading(run, assumed, is_assumed=True))
        readings[-1].check_commands()
        if index is not None:
            run.results.add(check_array_job(assumed, index))
    for check in () if is_assumed else max(readings, key=_Reading.extent).checks():
        if run.has_several_scripts:
            reason, detail = (text and f"{source.name}: {text}" for text in (check.reason, check.detail))
            check = replace(check, reason=reason, detail=detail)
        run.results.record(check)
    return readings


class _NamedConfig(NamedTuple):
    """A config that a script names: a file on disk, or a here-document in the script itself."""

    source: LintedFile
    here_document: Word | None = None


class _Reading:
    """One interpretation of a script."""

    def __init__(self, run: Run, script: Script, *, is_assumed: bool) -> None:
        self._run, self.script, self._results = run, script, run.results
        self._is_assumed = is_assumed
        self._variable_use = VariableUse(script)
        self._launches: list[tuple[Launch, Topology]] = []
        self._programs: list[Program] = []
        self._checks: list[Check] = []
        # lint may have misread such a script, or it is not yet the one that will run.
        self._is_doubtful = shell_code.is_template(script) or shell_code.is_for_another_shell(script)

    def extent(self) -> tuple[bool, int]:
        """How much this reading has understood."""
        return why_not_understood(self.script) is None, sum(check.status != "skipped" for check in self._checks)

    def checks(self) -> Iterator[Check]:
        if reason := why_not_understood(self.script):
            yield Check(name="launch", status="skipped", reason=reason)
        elif self._launches:
            assumption = ", if the script's defaults hold" if self._is_assumed else ""
            yield Check(
                name="launch", status="passed", detail=describe_launches(self.script, self._launches) + assumption
            )
        yield from self._checks

    def _add(self, findings: Iterable[Finding], *, is_doubtful: bool = False) -> None:
        for finding in findings:
            if finding.severity == "error" and (is_doubtful or self._is_doubtful or self._is_assumed):
                finding = replace(finding, severity="warning")
            self._results.add([finding])

    def _skip(self, name: str, reason: str) -> None:
        self._checks.append(Check(name=name, status="skipped", reason=reason))

    def check_text(self) -> None:
        """Run the checks that need no interpretation."""
        script = self.script
        if not script.is_embedded:
            self._add(shell_code.check_file_format(script))
        try:
            if shell_code.is_for_another_shell(script):
                raise NotChecked(f"{script.sources[0].name} is not a script for bash")
            for source in () if script.is_embedded else script.sources:
                self._add(shell_code.check_syntax(source))
        except NotChecked as reason:
            self._results.skip("syntax", str(reason))
        if not shell_code.is_for_another_shell(script):
            self._add([*shell_code.check_shell_code(script), *check_slips(script), *check_setup(script)])
            self._add([*check_strict_mode(script, self._variable_use), *check_tool_commands(script)])
            self._add([*check_copies(script), *check_shared_outputs(script), *check_main_address(script)])
            self._add(check_unset_variables(script, self._variable_use), is_doubtful=bool(script.unparsed_line))
            self._add([*check_misused_variables(script, self._variable_use), *check_against_siblings(script)])

    def check_commands(self) -> None:
        script, is_doubtful = self.script, bool(self.script.unparsed_line)
        for source in script.sources:
            self._results.register(source, FileKind.SCRIPT)
        self._add([*check_directives(script), *check_submissions(script), *check_array_range(script)])
        for launch in script.launches[:_MAX_LAUNCHES]:
            self._add(self._check_launch(launch), is_doubtful=is_doubtful)
        if len(script.launches) > _MAX_LAUNCHES:
            self._skip("program", f"only the first {_MAX_LAUNCHES} launches were checked")
        found = (find_program(script.project, launch) for launch in script.launches[:_MAX_LAUNCHES])
        is_program_here = any(program and program.is_exact for program in found)
        paths = check_paths(script, is_program_here=is_program_here)
        self._add(paths.findings, is_doubtful=is_doubtful)
        if paths.elsewhere and not is_program_here:
            self._skip(
                "paths", f"the script seems to be for another machine; {first_few(list(paths.elsewhere))} is not here"
            )
        program_text = "".join(program.text for program in dict.fromkeys(self._programs))
        are_programs_read = len(self._programs) == len(script.launches) > 0 and not script.unfollowed
        self._add(
            [
                *check_variables(script, program_text),
                *check_array(script, program_text, are_programs_read=are_programs_read),
            ]
        )

    def _check_launch(self, launch: Launch) -> Iterator[Finding]:
        installed = self._run.environments.default
        if accelerate := self._accelerate_config(launch):
            yield from check_accelerate(accelerate, installed)
        topology = topology_of(launch, accelerate, self._slots(launch))
        self._launches.append((launch, topology))
        logger.debug(
            "line %d starts %s: %s nodes, %s ranks on each",
            launch.line,
            launch.program,
            topology.nodes,
            topology.ranks_per_node,
        )
        context = LaunchContext(script=self.script, launch=launch, topology=topology, program=self._program(launch))
        if launch.launcher:
            yield from check_node_ranks(context)
            yield from check_rendezvous(context)
            yield from check_port(context)
            yield from check_rank_counts(context)
            yield from check_cpus(context)
            yield from check_model_parallelism(context)
        else:
            yield from check_plain_python(context)
            yield from check_lightning(context)
        yield from check_chosen_gpus(context)
        yield from check_resources(context)
        yield from check_container(context)
        yield from check_launcher_arguments(context)
        yield from self._check_program(context)
        if launch.launcher is Launcher.ACCELERATE:
            yield from check_accelerate_launch(context, accelerate)
        if deepspeed := self._deepspeed_config(launch, accelerate):
            findings = [*check_deepspeed(deepspeed, installed), *check_flags_against_config(context, deepspeed)]
            yield from findings
            if not any(map(DS_BATCH_SIZE_MISMATCH.raised, findings)):
                yield from check_batch_size_of_launch(context, deepspeed)
        yield from check_precision_flags(context)
        yield from check_bf16(self.script, launch, accelerate, deepspeed)

    def _program(self, launch: Launch) -> Program | None:
        project = self.script.project
        if launch.target and not self.script.written_text(launch.target.text) and not launch.options.get("no_python"):
            if found := find_program(project, launch):
                installed = self._run.environments.of(self.script, launch)
                self._programs.append(self._run.programs.read(project, launch, found.path, installed))
                return self._programs[-1]
            if launch.target.text != UNKNOWN:
                self._skip("program", f"the source of {printable(launch.target.text)} was not found")
        return None

    def _check_program(self, context: LaunchContext) -> Iterator[Finding]:
        script, launch, program = self.script, context.launch, context.program
        signature = None
        if program:
            found, installed = find_program(script.project, launch), self._run.environments.of(script, launch)
            # A file that only has the same name as the job's program may be another version of it.
            severity: Severity = "error" if found and found.is_exact else "warning"
            name, findings = str(as_shown(program.module.path)), list(check_compiles(program, installed, severity))
            if not program.module.tree.body:
                if not findings:
                    self._skip(
                        "program", f"{name} is empty, too large, or written for another Python than envkit's own"
                    )
            else:
                findings += self._check_imports(context, program, installed, severity)
                if isinstance(program.signature, Unreadable):
                    self._skip("arguments", f"those of {name} are not known, because {program.signature}")
                else:
                    signature = program.signature
                    findings += check_program_arguments(context, signature, installed, severity)
                if (settings := hydra_settings(program)) is not None:
                    findings += check_overrides(context, program, settings)
                elif not signature or signature.allows_others:
                    findings += check_argument_count(context, program)
                    findings += check_option_names(context, program)
                findings += check_option_values(context, program)
                findings += check_required_variables(context, program, self._variable_use)
            if program.module.tree.body or findings:
                has_failed = status_of(findings) == "failed" and not self._is_assumed
                self._checks.append(Check(name="program", status="failed" if has_failed else "passed", detail=name))
            yield from findings
        yield from check_argument_text(context, signature)
        yield from check_variables_for_program(context, self._variable_use, signature.options if signature else [])

    def _check_imports(
        self, context: LaunchContext, program: Program, installed: Installed, severity: Severity
    ) -> Iterator[Finding]:
        script, launch, index = self.script, context.launch, self.script.project.index
        if installed.prefix:
            is_proved = installed.is_chosen and not may_add_modules(script, launch)
            yield from check_imports(program, installed, index, severity if is_proved else "warning")
        else:
            self._skip("imports", "the job's environment is not known here; name it with --prefix")
        may_set_path = bool(installed.prefix or script.sourcing_lines or "PYTHONPATH" in script.text)
        yield from check_own_imports(program, launch, index, severity, may_set_path=may_set_path)

    def _accelerate_config(self, launch: Launch) -> Config | None:
        option = launch.options.get("config_file")
        if launch.launcher is not Launcher.ACCELERATE or not option:
            return None
        named = self._find_config(launch, option.value, FileKind.ACCELERATE)
        return read_accelerate_config(named.source, named.here_document) if named else None

    def _deepspeed_config(self, launch: Launch, accelerate: Config | None) -> Config | None:
        """Return the launch's DeepSpeed config. If Accelerate loads it, also check that it is strict JSON."""
        through_accelerate = deepspeed_file_of_accelerate(launch, accelerate)
        option = through_accelerate or _deepspeed_argument(launch)
        named = self._find_config(launch, option.value, FileKind.DEEPSPEED) if option else None
        if not named or (not named.here_document and kind_of(named.source) is FileKind.PYTHON):
            return None
        config = read_deepspeed_config(named.source, named.here_document)
        if through_accelerate:
            self._add(check_strict_json(config))
        return config

    def _slots(self, launch: Launch) -> dict[str, int | None] | None:
        """Check the hostfile of a `deepspeed` launch, and return the slots of each host."""
        option = launch.options.get("hostfile", "H")
        if launch.launcher is not Launcher.DEEPSPEED or not option:
            return None
        found = self.script.project.find_file(option.value.text, launch.variables.folder)
        # Do not lint a hostfile whose path appears twice in the script. The script probably writes that file, so the
        # copy on disk is left over from an earlier job.
        if not found or not found.is_exact or self.script.sources[0].text.count(option.value.text) != 1:
            return None
        source = self._results.register(read_source(as_shown(found.path)), FileKind.HOSTFILE)
        hostfile = read_hosts(source.text, strict=True)
        self._add(check_hostfile(source, hostfile))
        return None if hostfile.bad_lines else hostfile.slots

    def _find_config(self, launch: Launch, path: Word, kind: FileKind) -> _NamedConfig | None:
        script = self.script
        if text := script.written_text(path.text):
            job_script = script.sources[0]
            is_in_job_script = text.line and max(text.lines) <= len(job_script.lines)
            return _NamedConfig(job_script, text) if is_in_job_script else None
        if found := script.project.find_file(path.text, launch.variables.folder):
            return _NamedConfig(self._results.register(read_source(as_shown(found.path)), kind))
        self._skip(
            kind.value, f"{path.text} was not found" if path.is_known else "its path is not known before the job runs"
        )
        return None


def _deepspeed_argument(launch: Launch) -> Option | None:
    """Return the training program's option that names a DeepSpeed config."""
    options = (find_argument(launch.options.rest, name) for name in ("deepspeed_config", "deepspeed", "ds_config"))
    return next((option for option in options if option and option.value.text), None)
