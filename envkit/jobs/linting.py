"""`lint`: recognising each file, following a script to its configs, and judging them together."""

import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from envkit.errors import InputError
from envkit.findings import Check, Finding, Report
from envkit.findings.model import first_few, status_of
from envkit.jobs import config_rules, configs
from envkit.jobs.configs import Config
from envkit.jobs.hostfile import read_hosts
from envkit.jobs.installed import Installed
from envkit.jobs.launch_rules import LaunchRules
from envkit.jobs.options import Option, find_argument
from envkit.jobs.script import Launch, Script, read_script
from envkit.jobs.script_rules import check_lines, check_variables, finding_at
from envkit.jobs.sources import MAX_BYTES, Source, read_source
from envkit.jobs.topology import Topology, topology_of
from envkit.jobs.words import UNKNOWN, Word

_WITHOUT_BF16 = re.compile(
    r"(?<![a-z\d])(v100|p100|p40|k80|t4|volta|(rtx|gtx|geforce)?[-_]?[12]080)(?!\d)", re.IGNORECASE
)
_MODEL_PARALLEL = re.compile(
    r"(tensor|pipe\w*|sequence|context|model|expert)[-_]?(model[-_])?parallel|\b(tp|pp|sp|mp)[-_]size|PipelineModule|\bmpu\b|--(tp|pp)\b"
)
_DEEPSPEED_KEY = rf"({'|'.join(configs.DEEPSPEED_MARKS)}|fp16|bf16|gradient_accumulation_steps|optimizer)"


def kind_of(source: Source) -> str | None:
    def has(pattern: str) -> bool:
        return re.search(pattern, source.text, re.MULTILINE | re.IGNORECASE) is not None

    suffix, code = source.path.suffix.lower(), re.sub(r"(?m)^\s*(#|//).*", "", source.text).lstrip()
    if suffix == ".py" or has(r"\A#!.*python"):
        return "python"
    if has(r"\A\s*#!|^#SBATCH") or suffix in (".sh", ".bash", ".sbatch", ".slurm"):
        return "script"
    if has(r"""^[ {"]*(distributed_type|compute_environment|num_processes)"?\s*:"""):
        return "accelerate"
    if has(rf"""\b{_DEEPSPEED_KEY}["']?\s*:""") and (
        code.startswith(("{", "/*")) or suffix in (".json", ".hjson", ".conf")
    ):
        return "deepspeed"
    if has(r"^\s*\S+\s+slots\s*=") or "hostfile" in source.path.name.lower():
        return "hostfile"
    if has(r"^\s*(import \w|from \w\S* import )|^\w+ = \{"):
        return "python"
    if has(
        r"\b(srun|torchrun|accelerate launch|mpirun|deepspeed|python3?) .*(--|\.py)|^export \w+="
    ) and suffix not in (".yml", ".yaml", ".md"):
        return "script"
    return "deepspeed" if code.startswith("{") and re.search("deepspeed|ds_|zero", source.path.name.lower()) else None


def lint_files(paths: Sequence[Path], installed: Installed) -> Report:
    linter = _Linter(installed)
    sources = [(source, kind_of(source)) for source in map(read_source, paths)]
    for source, kind in sources:
        if not source.text.strip():
            raise InputError(source.name, "is empty")
        if kind is None and not any(other for _, other in sources):
            raise InputError(source.name, "is no job script, DeepSpeed or Accelerate config, or hostfile")
    # Scripts first: a config that one of them names is judged together with it.
    for source, kind in sorted(sources, key=lambda pair: pair[1] != "script"):
        if source.path.resolve() not in linter.sources:
            linter.judge(source, kind)
    findings = [
        finding
        for finding in dict.fromkeys(linter.findings)
        if not any(source.name == finding.file and source.silences(finding) for source in linter.sources.values())
    ]
    checks = [
        replace(check, status=status_of(f for f in findings if f.file == name)) if check.status != "skipped" else check
        for name, check in linter.checks
    ]
    names = tuple(source.name for source in linter.sources.values())
    return Report(command="lint", compared_with=names, checks=tuple(checks), findings=tuple(findings))


class _Linter:
    def __init__(self, installed: Installed) -> None:
        self._installed = installed
        self.sources: dict[Path, Source] = {}
        self.checks: list[tuple[str, Check]] = []
        self.findings: list[Finding] = []

    def _note(self, source: Source, kind: str) -> Source:
        if source.path.resolve() not in self.sources:
            self.checks.append((source.name, Check(name=kind, status="passed", detail=source.name)))
        return self.sources.setdefault(source.path.resolve(), source)

    def _skip(self, kind: str, reason: str) -> None:
        if (entry := ("", Check(name=kind, status="skipped", reason=reason))) not in self.checks:
            self.checks.append(entry)

    def judge(self, source: Source, kind: str | None) -> None:
        found = configs.read_python_configs(source) if kind == "python" else []
        if kind is None or (kind == "python" and not found):
            return self._skip("other", f"{source.name} holds no job script and no literal config")
        self._note(source, kind)
        if kind == "script":
            self._script(read_script(source))
        elif kind == "accelerate":
            config = configs.read_accelerate_config(source)
            self.findings += [
                *config_rules.check_accelerate(config, self._installed),
                *config_rules.check_accelerate_alone(config),
            ]
            named = config.get("deepspeed_config", "deepspeed_config_file")
            beside = [
                path for folder in (source.path.parent, Path()) if named and os.path.isfile(path := folder / str(named))
            ]
            found = [
                self._strictly(configs.read_deepspeed_config(self._note(read_source(p), "deepspeed")))
                for p in beside[:1]
            ]
        elif kind == "deepspeed":
            found = [configs.read_deepspeed_config(source)]
        elif kind == "hostfile":
            self._hosts(source)
        for config in found:
            self.findings += config_rules.check_deepspeed(config, self._installed)
        return None

    def _hosts(self, source: Source) -> dict[str, int | None]:
        hosts, problems = read_hosts(source.text, strict=True)
        for line, cause in problems:
            message = f"DeepSpeed refuses this line: it {cause}."
            self.findings.append(
                source.finding("hostfile-invalid", line, "hostfile", message, "HOST slots=GPUS, once for each host")
            )
        return {} if problems else hosts

    def _strictly(self, config: Config) -> Config:
        if config.loose_line and not config.bare:
            message = (
                "Accelerate and Transformers read this file as strict JSON: no comments, and no comma before a bracket."
            )
            self.findings.append(
                config.source.finding("ds-config-syntax", config.loose_line, "syntax", message, "make it plain JSON")
            )
        return config

    def _named(self, script: Script, path: Word, kind: str) -> tuple[Source, Word | None] | None:
        """A file that the script names: one that it writes itself, or one on disk."""
        if text := script.written.get(path.text):
            return (script.sources[0], text) if text.line and max(text.lines) <= len(script.sources[0].lines) else None
        if not (found := script.find(path)):
            self._skip(
                kind, f"{path.text} was not found" if path.is_known else "its path is not known before the job runs"
            )
            return None
        return self._note(read_source(found), kind), None

    def _script(self, script: Script) -> None:
        for source in script.sources:
            self._note(source, "script")
        findings = list(check_lines(script))
        programs = [script.find(launch.options.rest[0]) for launch in script.launches if launch.options.rest]
        small = [
            path
            for path in dict.fromkeys(programs)
            if path and path.suffix == ".py" and path.stat().st_size < MAX_BYTES
        ]
        program_text = "".join(read_source(path).text for path in small)
        findings += check_variables(script, program_text)
        for launch in script.launches:
            found = list(self._launch(script, launch, program_text))
            doubtful = script.syntax_error is not None
            findings += [replace(f, severity="warning") if doubtful and f.severity == "error" else f for f in found]
        self.findings += findings
        if script.unread:
            self._skip("launch", f"what {first_few(list(dict.fromkeys(script.unread)))} starts could not be read")

    def _launch(self, script: Script, launch: Launch, program_text: str) -> Iterator[Finding]:
        options, accelerate, slots = launch.options, None, None
        if launch.tool == "accelerate" and (option := options.get("config_file")):
            named = self._named(script, option.value, "accelerate")
            accelerate = configs.read_accelerate_config(*named) if named else None
            yield from config_rules.check_accelerate(accelerate, self._installed) if accelerate else ()
        hostfile = options.get("hostfile", "H") if launch.tool == "deepspeed" else None
        # A script that names its hostfile twice most likely writes it.
        if (
            hostfile
            and script.sources[0].text.count(hostfile.value.text) == 1
            and (path := script.find(hostfile.value))
        ):
            slots = self._hosts(self._note(read_source(path), "hostfile"))
        shape = topology_of(launch, accelerate, slots)
        yield from LaunchRules(script=script, launch=launch, shape=shape).findings()
        by_accelerate = _accelerates_file(launch, accelerate)
        yield from _accelerate_and_deepspeed(script, launch, shape, accelerate, by_accelerate)
        arguments = (find_argument(options.rest, name) for name in ("deepspeed_config", "deepspeed", "ds_config"))
        given = by_accelerate or next((option for option in arguments if option and option.value.text), None)
        named = self._named(script, given.value, "deepspeed") if given else None
        deepspeed = configs.read_deepspeed_config(*named) if named and kind_of(named[0]) != "python" else None
        if deepspeed:
            if by_accelerate:
                self._strictly(deepspeed)
            own = list(config_rules.check_deepspeed(deepspeed, self._installed))
            yield from own
            words = " ".join(word.text for word in launch.words)
            is_plain = (
                not _MODEL_PARALLEL.search(f"{words} {deepspeed.source.text} {program_text}")
                and not launch.situation.uncertain
            )
            if is_plain and shape.world and not any(finding.rule == "ds-batch-size-mismatch" for finding in own):
                yield from config_rules.check_batch(deepspeed, shape.world)
        yield from _bf16(script, launch, accelerate, deepspeed)


def _accelerates_file(launch: Launch, accelerate: Config | None) -> Option | None:
    named = accelerate.get("deepspeed_config", "deepspeed_config_file") if accelerate else None
    in_file = Option(value=Word.at(str(named), launch.line), line=launch.line) if named else None
    return launch.options.get("deepspeed_config_file") or in_file


def _accelerate_and_deepspeed(
    script: Script, launch: Launch, shape: Topology, accelerate: Config | None, file: Option | None
) -> Iterator[Finding]:
    if launch.tool != "accelerate":
        return
    has_no_file = not launch.options.get("config_file") and not launch.options.incomplete
    if file and shape.kind != "use_deepspeed" and (shape.kind != UNKNOWN or has_no_file):
        message = (
            "Without --use_deepspeed, Accelerate never hands the DeepSpeed config on, and the job trains without ZeRO."
        )
        fix = "--use_deepspeed" + " in place of --multi_gpu" * bool(launch.options.get("multi_gpu"))
        yield finding_at(
            script,
            "ds-config-ignored",
            file.line,
            "accelerate",
            message,
            fix,
            "warning" if shape.kind == UNKNOWN else "error",
        )
    elif file and accelerate:
        section = accelerate.get("deepspeed_config")
        paths: list[configs.Path] = [
            ("deepspeed_config", key) for key in config_rules.SHORTCUTS if isinstance(section, dict) and key in section
        ]
        if accelerate.get("mixed_precision") is not None and not launch.options.get("mixed_precision"):
            paths.append(("mixed_precision",))
        yield from (config_rules.conflict(accelerate, path) for path in paths)
    is_simple = shape.kind == "" or (shape.kind == UNKNOWN and has_no_file and shape.total == 1)
    if (
        is_simple
        and find_argument(launch.options.rest, "deepspeed", "deepspeed_config")
        and "LOCAL_RANK" not in launch.variables.values
    ):
        message = "For one process, Accelerate sets no rank variables, so DeepSpeed falls back to MPI."
        yield finding_at(
            script, "deepspeed-without-launcher", launch.line, "accelerate", message, "add --use_deepspeed", "warning"
        )


def _bf16(script: Script, launch: Launch, accelerate: Config | None, deepspeed: Config | None) -> Iterator[Finding]:
    models = [_WITHOUT_BF16.search(model) for model in launch.place.step.gpu_models()]
    if not all(models) or not models[0]:
        return
    message = f"The job asks for {models[0][0]} GPUs, which have no bf16."
    flag = find_argument(launch.words, "bf16")
    named = (find_argument(launch.words, name) for name in ("mixed_precision", "precision", "torch_dtype", "dtype"))
    option = flag if flag and flag.value.text.lower() in ("", "true", "1", "yes") else None
    if option := option or next((o for o in named if o and o.value.text.startswith(("bf16", "bfloat16"))), None):
        fix = script.excerpt(option.line).strip().replace("bf16", "fp16").replace("bfloat16", "float16")
        yield finding_at(script, "bf16-unsupported-gpu", option.line, "bf16", message, fix)
    elif deepspeed and deepspeed.get("bf16", "enabled") is True:
        yield deepspeed.finding(
            "bf16-unsupported-gpu", ("bf16", "enabled"), message, '"fp16": {"enabled": true}, and no bf16'
        )
    elif accelerate and accelerate.get("mixed_precision") == "bf16" and not launch.options.get("mixed_precision"):
        yield accelerate.finding("bf16-unsupported-gpu", ("mixed_precision",), message, "mixed_precision: fp16")
