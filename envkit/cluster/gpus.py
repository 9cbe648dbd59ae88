"""The check `gpus`: the agents have every GPU of the job, and each node's driver shows them all."""

from envkit.cluster.nodes import abbreviate
from envkit.cluster.quick import CHECK_NOT_REACHED
from envkit.cluster.session import Session, check_report, not_reached_report, skipped_report
from envkit.rules import Family, Fix, Report, Rule
from envkit.rules.model import not_reached
from envkit.wording import counted

GPU_MISSING = Rule(
    id="gpu-missing",
    family=Family.CLUSTER,
    meaning="The driver shows fewer GPUs on a node than the scheduler has given the job there.",
    harm="The rank that should get the missing GPU fails, and the job with it.",
    remedy="Exclude the node, and tell the administrators.",
)


def check_gpus(session: Session) -> Report:
    allocated, facts, nodes = session.launcher.gpus, session.facts, session.fleet.alive
    if allocated is None:
        return skipped_report(["gpus"], "no scheduler says which GPUs the job has")
    total = sum(allocated.get(node, 0) for node in session.options.nodes)
    if not total:
        return skipped_report(["gpus"], "the job has no GPU")
    if short := [node for node in nodes if _is_short(facts[node].visible_gpus, facts[node].expected_gpus)]:
        first = facts[short[0]]
        message = f"The job has {counted(first.expected_gpus, 'GPU')} on {short[0]}, "
        message += f"but the driver there shows {first.visible_gpus}."
        return check_report("gpus", [session.blame(short, GPU_MISSING, message, Fix.say("tell the administrators"))])
    reached = sum(facts[node].granted_gpus for node in nodes)
    if session.launcher.has_other_parts:
        return not_reached_report(["gpus"], "those of the job's other parts")
    if reached >= total:
        by_count: dict[int, list[str]] = {}
        for node in nodes:
            by_count.setdefault(facts[node].granted_gpus, []).append(node)
        places = ", ".join(f"{count} on {abbreviate(names)}" for count, names in by_count.items())
        return check_report("gpus", [], f"all {total} of the job's: {places}")
    findings = []
    if partial := [node for node in nodes if facts[node].granted_gpus < allocated.get(node, 0)]:
        message = f"Slurm gave the check only {reached} of the job's {total} GPUs, so the others were not tested."
        findings.append(CHECK_NOT_REACHED.finding(subject=abbreviate(partial), message=message, nodes=tuple(partial)))
    check = not_reached("gpus", f"{total - reached} of the job's {total} GPUs")
    return Report(command="cluster", checks=(check,), findings=tuple(findings))


def _is_short(visible: int | None, expected: int) -> bool:
    return visible is not None and visible < expected
