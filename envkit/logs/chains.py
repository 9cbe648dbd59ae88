"""Decides which line of a traceback names its cause: one exception of its chain, or a later line of a message."""

from envkit.logs.lines import Line
from envkit.logs.model import Block, Naming, Raised
from envkit.logs.signatures import APPLICATION, Tier, table


def frames_text(raised: Raised) -> str:
    """Return the frames as text, for the conditions of signatures."""
    return "\n".join(f"{frame.path} in {frame.function}\n{frame.source}" for frame in raised.frames)


def replaces(later: Naming, earlier: Naming, *, only_passes_on: bool) -> bool:
    """Tell whether a later exception of a chain names the cause better than an earlier one.

    A specific fault stays the cause, whatever is raised while it is handled. Among ordinary exceptions the last counts,
    because the program expected the earlier ones. The exception is a wrapper that says nothing itself. An exception
    that no signature names is such a wrapper if it `only_passes_on` a named one.
    """
    if earlier.cause.tier is Tier.APPLICATION:
        if later.cause.is_wrapper or (
            only_passes_on and later.cause is APPLICATION and earlier.cause is not APPLICATION
        ):
            return False
        return later.cause.tier is not Tier.SYMPTOM or earlier.cause is APPLICATION
    if later.cause.tier is Tier.APPLICATION:
        return earlier.cause.tier is Tier.SYMPTOM and not later.cause.is_wrapper
    return later.cause.tier < earlier.cause.tier


def may_continue(naming: Naming | None) -> bool:
    """Tell whether a line with this naming can be part of an exception's message, and is not another program's."""
    if not naming:
        return True
    cause = naming.cause
    return cause.name == "peer-lost" or not (cause.is_fatal or cause.is_minor or cause.tier >= Tier.STOPPED)


def continue_message(block: Block, line: Line, naming: Naming | None) -> None:
    """Add a line to the message of the block's last exception, and let it name the cause if it does that better."""
    raised = block.chain[-1]
    raised.more.append(line.text)
    is_unnamed = block.cause is APPLICATION or block.cause.is_wrapper
    if not naming and is_unnamed and len(raised.more) <= 3:
        # Rich wraps a long message, which can split a signature.
        joined = " ".join(raised.text.split())
        signs = (sign for sign, _ in table().matches(joined, joined, frames_text(raised)))
        naming = next((Naming(s.cause, raised.line, s.pattern) for s in signs if s.cause.tier < Tier.VAGUE), None)
    if not naming or naming.cause.is_wrapper:
        return
    if naming.cause.tier < block.tier or (is_unnamed and naming.cause.tier is not Tier.SYMPTOM):
        block.naming = naming
