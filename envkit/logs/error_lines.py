"""Tells whether a line that no signature knows reports an error."""

import re

# Words that show that an error on this line is only a warning, or was handled.
_NOT_FATAL = re.compile(
    r"Warning: |\[W\d* |\bW\d{4} |\bINFO\b|\bWARNING\b|\bDEBUG\b|\(ignored\)|warnings\.warn|^\++ |^#|: [WI] [\w/]+\.cc"
    r"|failed call to cuInit|Unable to register cu"  # TensorFlow prints these when TensorBoard imports it.
    r"|collect2: error"  # DeepSpeed links test programs to see which libraries exist.
    r"|^Exception raised from |pip's dependency resolver|going to /tmp instead|^wandb: (ERROR Error while|Network)"
    r"|(?i:\bcaught(?! (collective|signal|\w+Error in))|\bretry(ing)?\b|\bskip(ping)?\b|^\[warn"
    r"|falling back|\bignoring\b)"
)
_SOME_ERROR = re.compile(
    r"\b(?:ERROR|FATAL|FAILED)\b(?![=/])|\[E\d* |\bE(?:\d{4}){1,2} |(?<!slurmstepd: )\b(?:[Ee]rror|[Ff]atal): +[^\d\s]"
    r"|\bAssertion\b.* failed|core dumped|^Aborted|^\W*Error \w+ing\b|^\u274c "
    r"|\b(?:[Ee]rror|[Ee]xception) (?:has )?occurred|^(?:Could not|Cannot|Unable to|Failed to) "
)
# Python's own wording of an exception, which a program has caught and printed with no traceback, at any log level.
_CAUGHT_EXCEPTION = re.compile(
    r"' object (?:has no attribute '|is not (?:callable|iterable|subscriptable))|\bname '\w+' is not defined"
    r"|\b(?:list|tuple|string) index out of range|\[Errno \d+\] \w|unsupported operand type\(s\)"
)
_INTRODUCES_EXCEPTION = re.compile(r"\b(?:[Ee]rror|[Ee]xception) (?:has )?occurred[^:]{0,60}: \S")


def is_warning(text: str) -> bool:
    return bool(_NOT_FATAL.search(text))


def reports_error(text: str) -> bool:
    if _SOME_ERROR.search(text) and not is_warning(text):
        return True
    return bool(_CAUGHT_EXCEPTION.search(text)) and not is_warning(text.replace("INFO", ""))


def is_caught_exception(text: str) -> bool:
    """Tell whether the line is what a program prints in an `except` clause, in place of a traceback."""
    return bool(_CAUGHT_EXCEPTION.search(text) or _INTRODUCES_EXCEPTION.search(text))
