"""Names the cause of a job's failure and its fix, and turns them into findings."""

import io
import logging
import re
from collections.abc import Sequence
from dataclasses import replace

from envkit.logs.blocks import BlockReader
from envkit.logs.error_lines import is_caught_exception
from envkit.logs.explanation import Explanation, Need, excerpt, quoted
from envkit.logs.lines import Line
from envkit.logs.model import Block, Log
from envkit.logs.ordinary import explain_caught, explain_ordinary, from_signature
from envkit.logs.scanning import scan
from envkit.logs.signatures import Tier, table
from envkit.logs.timeline import Diagnosis, diagnose
from envkit.logs.timeouts import describe_timeout
from envkit.logs.tracebacks import own_frame
from envkit.rules import Finding, Fix
from envkit.rules.model import Severity
from envkit.rules.shared import (
    COLLECTIVE_TIMEOUT,
    MASTER_UNREACHABLE,
    MPI_INIT_FAILED,
    RENDEZVOUS_TIMEOUT,
    UNKNOWN_FAILURE,
    USER_SITE_LEAK,
)
from envkit.wording import first_few, ranges

logger = logging.getLogger(__name__)

_MIXED_MPI = re.compile(r"undefined symbol|prterun-exec-failed")
# These causes fit any program that fails, so they add nothing to what a probe already reports.
_UNSPECIFIC_CAUSES = ("native-crash", "interrupted", "environment-not-activated")
_SHOWN_LINES = 3
_SHOWN_SYMPTOMS = 3
_SHOWN_OTHER_CAUSES = 2


def known_cause(output: str) -> Explanation | None:
    """Return the specific cause in the output of a failed process, such as a linking fault or a GPU fault.

    Return None for an ordinary error, such as a missing module or an exception that no signature names.
    """
    log = Log()
    scan(io.BytesIO(output.encode(errors="replace")), BlockReader(log, "output"))
    diagnosis = diagnose(log)
    for blocks in filter(None, (diagnosis.explanation, diagnosis.root, *diagnosis.others)):
        cause = blocks[0].cause
        is_ordinary = cause.tier is Tier.APPLICATION or cause.tier >= Tier.SYMPTOM or cause.name in _UNSPECIFIC_CAUSES
        if cause.rule_id and not is_ordinary:
            return _explain(blocks, log, ())
    return None


def check_of(rule: str) -> str:
    """Return the static checks that can confirm the rule with this id, as for `--only`. It is empty if none can."""
    return next((cause.check for cause in table().causes.values() if cause.rule_id == rule and cause.check), "")


def findings_of(diagnosis: Diagnosis, log: Log) -> tuple[tuple[Finding, ...], Need | None]:
    """Return a finding for the root and for a few other faults, and what the job lacked at the root."""
    findings, need = [], None
    if diagnosis.root:
        named = diagnosis.explanation or diagnosis.root
        explanation = _explain(named, log, diagnosis.followed)
        if diagnosis.explanation and diagnosis.root[0].tier is Tier.APPLICATION and named[0].cause.is_minor:
            explanation = _joined(explanation, _explain(diagnosis.root, log, diagnosis.followed))
        finding = _finding(explanation, [*named, *diagnosis.root], log, "error")
        findings, need = [replace(finding, symptoms=_symptoms(diagnosis.followed))], explanation.need
    for blocks in diagnosis.others[:_SHOWN_OTHER_CAUSES]:
        findings.append(_finding(_explain(blocks, log, ()), blocks, log, "error"))
    for blocks in diagnosis.survived[:_SHOWN_OTHER_CAUSES]:
        explanation = _explain(blocks, log, ())
        explanation = replace(explanation, message=f"{explanation.message} The job went on after this.")
        findings.append(_finding(explanation, blocks, log, "warning"))
    return tuple(findings), need


def _joined(setup: Explanation, root: Explanation) -> Explanation:
    """Join a failed activation to the error that it led to. The root's own fix stays, in case it did not."""
    message = f"{setup.message}\nThen: {root.message}"
    return replace(setup, message=message, fix=setup.fix.otherwise(root.fix), need=root.need)


def _finding(explanation: Explanation, blocks: Sequence[Block], log: Log, severity: Severity) -> Finding:
    first = blocks[0]
    number = first.naming.line.number
    logger.debug("%s:%d matches the cause %s, of tier %s", first.file, number, first.cause.name, first.tier.name)
    return explanation.rule.finding(
        # If the job has failed, this is an error even under a rule that usually only warns.
        severity=severity,
        subject=_ranks_and_hosts(blocks, log) or "the job",
        message=explanation.message,
        fix=explanation.fix + (first.cause.confirm if first.cause.raises(explanation.rule) else None),
        file=first.file,
        line=number,
        evidence=_evidence(blocks),
    )


def _explain(blocks: Sequence[Block], log: Log, followed: Sequence[Block]) -> Explanation:
    """Return the cause's own message and fix, with whatever the rest of the log adds to them."""
    first = blocks[0]
    if first.tier is Tier.APPLICATION:
        is_alone = len(blocks) == 1
        others_noticed = any(b.tier is Tier.TIMEOUT or b.cause.name == "peer-lost" for b in followed)
        return explain_ordinary(first, log, is_one_of_many_ranks=is_alone and others_noticed)
    if first.cause.name == "error-line" and not first.chain and is_caught_exception(first.line.text):
        return explain_caught(first)
    if not (rule := first.cause.rule):
        return _explain_unknown(first)
    if rule is COLLECTIVE_TIMEOUT:
        return describe_timeout(blocks, log)
    explanation = from_signature(first)
    if rule is MPI_INIT_FAILED:
        explanation = _with_mpi_details(explanation, log)
    if first.cause.involves_mpi:
        explanation = _with_mpi_fallback(explanation, log)
    if rule in (RENDEZVOUS_TIMEOUT, MASTER_UNREACHABLE):
        explanation = _with_ignored_address(explanation, log)
    return explanation


def _with_mpi_details(explanation: Explanation, log: Log) -> Explanation:
    if {"mpi-framework", "mpi-component"} <= log.facts.keys():
        framework, component = (log.facts[name][0].value for name in ("mpi-framework", "mpi-component"))
        details = f"Open MPI was asked for the {framework} component {component}, which it cannot open."
        fix = Fix.unset(f"OMPI_MCA_{framework}").otherwise(
            Fix.say(f"remove {component} from --mca and from ~/.openmpi/mca-params.conf")
        )
    elif any(_MIXED_MPI.search(block.text) for block in log.blocks):
        details = "MPI's libraries come from different builds."
        fix = Fix.say("repair MPI: envkit doctor names the wrong file or variable, and envkit sync repairs from a lock")
    else:
        return explanation
    return replace(explanation, message=f"{explanation.message} {details}", fix=fix)


def _with_mpi_fallback(explanation: Explanation, log: Log) -> Explanation:
    """Add that DeepSpeed starts MPI only when no launcher is used, if the log suggests that this happened."""
    if "mpi-fallback" in log.facts:
        details = "No launcher set the rank variables, so DeepSpeed fell back to MPI."
    elif explanation.rule is MPI_INIT_FAILED and "deepspeed" in log.facts:
        details = "If no launcher started the job, DeepSpeed found no rank variables, and fell back to MPI."
    else:
        return explanation
    launcher = Fix.say("start the job with deepspeed, torchrun or accelerate launch, so that MPI is never used")
    message = f"{explanation.message} {details}"
    return replace(explanation, message=message, fix=launcher.otherwise(explanation.fix), advises_launcher=True)


def _with_ignored_address(explanation: Explanation, log: Log) -> Explanation:
    if not (warnings := log.facts.get("address-ignored")):
        return explanation
    number = warnings[0].line.number
    details = f"Line {number} warns that master_addr was ignored: c10d reads only the rendezvous endpoint."
    fix = explanation.fix + Fix.say(
        "pass --rdzv_endpoint=$MASTER_ADDR:$MASTER_PORT; with Accelerate, pass --main_process_ip and no --same_network"
    )
    return replace(explanation, message=f"{explanation.message} {details}", fix=fix)


def _explain_unknown(root: Block) -> Explanation:
    message, advice = "This is the error that ended the job. No rule knows it.", "start from the lines shown"
    if root.cause.name == "cut-traceback":
        message, advice = "A traceback is cut off before its exception.", "run envkit explain on the whole log"
    elif root.cause.name == "peer-lost":
        message = "The ranks lost contact, and these logs do not show why. Usually another rank has died."
        advice = "add the logs of the other nodes; if they show nothing, run the job again with NCCL_DEBUG=INFO"
    elif root.tier is Tier.REPORT:
        message = "A process failed, and printed no error here. The lines shown are the last before it ended."
        advice = "read those lines; if standard error went to another file, give that file to envkit explain too"
    return Explanation(UNKNOWN_FAILURE, message, Fix.say(advice))


def _ranks_and_hosts(blocks: Sequence[Block], log: Log) -> str:
    """Return where the errors happened, such as "rank 5 on gpu-02", as far as the log shows it."""
    ranks = {block.origin.rank for block in blocks if block.origin.rank is not None}
    tasks = {block.origin.task for block in blocks if block.origin.task is not None}
    hosts = {block.origin.host for block in blocks if block.origin.host}
    hosts = hosts or {span.host for span in log.tasks[:1000] if any(span.first <= task <= span.last for task in tasks)}
    hosts = hosts or {found[1] for block in blocks if (found := re.search(r" ON (\S+) CANCELLED", block.line.text))}
    summary = log.first_failure if blocks[0].tier <= Tier.SIGNAL else {}
    if re.fullmatch(r"\d{1,7}", summary.get("rank", "")) and (not ranks or int(summary["rank"]) in ranks):
        ranks = ranks or {int(summary["rank"])}
        if not hosts and "host" in summary:
            hosts = {summary["host"]}
    if not hosts and log.tasks and not tasks:
        # srun reports the task that failed before those that it then terminates.
        hosts = {log.tasks[0].host}
    who = f"rank {ranges(ranks)}" if ranks else f"task {ranges(tasks)}" if tasks else ""
    return " on ".join(filter(None, [who, first_few(sorted(hosts))]))


def _evidence(blocks: Sequence[Block]) -> tuple[str, ...]:
    """Return the lines to quote: some of those that name the cause, and always the root's."""
    different: dict[str, Block] = {}
    for block in blocks:
        different.setdefault(re.sub(r"0x\w+|\d+", "", block.naming.line.text)[-80:], block)
    by_cause: dict[str, list[Block]] = {}
    for block in different.values():
        by_cause.setdefault(block.cause.name, []).append(block)
    shown = [block for group in list(by_cause.values())[:_SHOWN_LINES] for block in group[: _SHOWN_LINES - 1]]
    lines = [text for block in sorted(shown, key=lambda block: (block.file, block.place)) for text in _lines_of(block)]
    return tuple(map(quoted, dict.fromkeys(lines)))


def _lines_of(block: Block) -> list[str]:
    if block.tier is Tier.REPORT and not block.cause.rule_id:
        return [line.text for line in (*block.before, block.line)]
    # The first exception of a chain is where the trouble began, and the last is what ended the process.
    stated: set[Line] = {block.naming.line, *(raised.line for raised in block.chain[:1] + block.chain[-1:])}
    in_order = sorted(stated, key=lambda line: line.number)
    lines = [excerpt(block.naming) if line == block.naming.line else line.text for line in in_order]
    lines = list(dict.fromkeys(lines))
    if block.chain and block.naming.line == block.chain[-1].line and lines[-1].endswith(":"):
        lines += block.chain[-1].more[:2]
    if block.frames and (block.tier in (Tier.APPLICATION, Tier.SYMPTOM) or block.cause.raises(USER_SITE_LEAK)):
        frames = dict.fromkeys(filter(None, [own_frame(block.frames), block.frames[-1]]))
        where = [f'File "{frame.path}", line {frame.number}: {frame.source}'.rstrip(": ") for frame in frames]
        lines = [*lines[:-1], *where, lines[-1]] if len(block.chain) > 1 else [*where, *lines]
    return lines


def _symptoms(followed: Sequence[Block]) -> tuple[str, ...]:
    groups: dict[str, list[Block]] = {}
    for block in sorted(followed, key=lambda block: block.tier):
        if not block.cause.is_minor and block.cause.name != "cut-traceback":
            is_report = block.tier is Tier.REPORT
            groups.setdefault("" if is_report else block.cause.rule_id or block.cause.name, []).append(block)
    lines = []
    for blocks in groups.values():
        first = blocks[0]
        ranks = {block.origin.rank for block in blocks if block.origin.rank is not None}
        if first.tier is Tier.REPORT:
            words = table().causes["launcher-report"].message
        elif first.tier in (Tier.APPLICATION, Tier.SIGNAL):
            words = quoted(first.line.text, 100)
        else:
            words = first.cause.rule_id or first.cause.message
        number = first.line.number
        lines.append(f"{words} (rank {ranges(ranks)}, line {number})" if ranks else f"{words} (line {number})")
    return tuple(lines[:_SHOWN_SYMPTOMS])
