"""Settings and missing parts that keep NCCL off the fabric, with no plugin involved."""

from collections.abc import Iterator

from envkit.checks.discovery import Context, static_rule
from envkit.environment.loader import trace
from envkit.files import list_folder
from envkit.rules import Finding, Fix
from envkit.rules.shared import NCCL_PLUGIN_FAILED, NCCL_TCP_FALLBACK

_VERBS_LIBRARIES = ("libibverbs.so", "libibverbs.so.1")


@static_rule(order=10)
def check_tcp_settings(context: Context) -> Iterator[Finding]:
    facts = context.facts
    if not (fabric := facts.fabric) or not facts.nccl_library:
        return
    tcp_values = {"NCCL_NET": "socket"}
    tcp_values |= {"NCCL_NET_PLUGIN": "none"} if fabric.needs_plugin else {"NCCL_IB_DISABLE": "1"}
    for name, value in tcp_values.items():
        if facts.nccl_settings.get(name, "").lower() == value:
            is_in_shell = name in facts.variables
            yield NCCL_TCP_FALLBACK.finding(
                subject=name,
                message=f"{name}={facts.nccl_settings[name]} makes NCCL use TCP between nodes, and not {fabric.value}.",
                fix=Fix.unset(name) if is_in_shell else Fix.say(f"remove {name} from ~/.nccl.conf or /etc/nccl.conf"),
            )
    if fabric.needs_plugin and facts.nccl_settings.get("NCCL_NET", "").lower() == "ib":
        yield NCCL_PLUGIN_FAILED.finding(
            subject="NCCL_NET",
            message=f"NCCL_NET=IB asks for NCCL's own InfiniBand code, which cannot drive {fabric.value}. "
            "NCCL would refuse to start.",
            fix=Fix.unset("NCCL_NET"),
        )


@static_rule(order=20)
def check_verbs(context: Context) -> Iterator[Finding]:
    facts = context.facts
    if not (fabric := facts.fabric) or fabric.needs_plugin or not facts.nccl_library:
        return
    # NCCL opens the library when it starts, and goes on with TCP if it cannot.
    found = trace(facts.target.python, facts.target.prefix, _VERBS_LIBRARIES, facts.variables)
    if not found.failure and all(name in found.not_preloaded for name in _VERBS_LIBRARIES):
        ask = Fix.say("install the system's libibverbs, in the image if the job runs in one")
        yield NCCL_TCP_FALLBACK.finding(
            subject="libibverbs.so.1",
            message=f"NCCL needs libibverbs.so.1 for {fabric.value}, and would not find it. It would use TCP.",
            fix=context.fixes.conda("install", "rdma-core").otherwise(ask) if facts.target.is_conda else ask,
        )
    elif facts.resources.infiniband and not list_folder("/dev/infiniband"):
        yield NCCL_TCP_FALLBACK.finding(
            subject="/dev/infiniband",
            message=f"This node has {fabric.value} adapters, but not the device files that open them. "
            "NCCL would use TCP.",
            fix=Fix.say("give the container /dev/infiniband, as with docker run --device=/dev/infiniband"),
        )
