"""The values that Slurm's options accept on every site."""

import re

_COUNT = (r"\s*\+?\d+", "a whole number")
_SIZE = (r"(?i)\s*\+?\d+([KMGT]B?)?", "a whole number with K, M, G or T after it, such as 64G")
_TIME = (
    r"(?i)-1|infinite|unlimited|\d+-|(\d*-)?\d+|(\d+-)?\d+(:\d+){1,2}",
    "minutes, HH:MM:SS or DAYS-HH:MM:SS",
)
_GPUS = (r"(?![=:])[\w.+:=,-]*", "a number, or a type and a number such as a100:4")
_NAME = (r"(?![=:]).*", "the name alone, with no = or : before it")
_MAIL_EVENTS = r"NONE|ARRAY_TASKS|BEGIN|END|FAIL|INVALID_DEPEND|REQUEUE|ALL|STAGE_OUT|TIME_LIMIT(_[589]0)?"
_INDEXES = r"\d+(-\d+(:\d+)?)?"
# For each option: a pattern for its value, and the same in words.
_FORMS = {
    **dict.fromkeys(
        """ntasks cpus-per-task cpus-per-gpu mincpus ntasks-per-node ntasks-per-core ntasks-per-socket
        ntasks-per-gpu""".split(),
        _COUNT,
    ),
    **dict.fromkeys(("mem", "mem-per-cpu", "mem-per-gpu", "tmp"), _SIZE),
    **dict.fromkeys(("time", "time-min"), _TIME),
    **dict.fromkeys(("gpus", "gpus-per-node", "gpus-per-task"), _GPUS),
    **dict.fromkeys(("partition", "constraint", "nodelist"), _NAME),
    "nodes": (r"(?i)\s*(\d+[KM]?)?(-(\d+[KM]?)?)?\s*|\d+([-,:]\d+)+", "a number, or a range such as 2-4"),
    "gres": (r"([A-Za-z].*)?", "a resource and its count, such as gpu:4"),
    # Slurm passes over the events that it does not know, as long as it knows one.
    "mail-type": (rf"(?i)(.*,)?({_MAIL_EVENTS})(,.*)?", "events such as BEGIN,END,FAIL or ALL"),
    "array": (rf"(\[?{_INDEXES}(,{_INDEXES})*,?\]?(%\d+)?\]?)?", "indexes such as 0-9, 1,3,5 or 0-99%10"),
    "open-mode": (r"(?i)[at].*", "append or truncate"),
}
_LONGEST_VALUE = 200


def wanted_instead(option: str, value: str) -> str:
    """Return in words what the option takes, if Slurm refuses this value. Otherwise return ""."""
    if option not in _FORMS or len(value) > _LONGEST_VALUE:
        return ""
    pattern, words = _FORMS[option]
    ranges = re.findall(r"(\d+)-(\d+)", value) if option in ("nodes", "array") else []
    return "" if re.fullmatch(pattern, value) and all(int(low) <= int(high) for low, high in ranges) else words
