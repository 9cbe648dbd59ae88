"""Makes a fix from an exception's own words: which name, key, argument, type or size is wrong."""

import re
from functools import cache
from pathlib import Path

import msgspec
import tomli

from envkit.logs.explanation import quoted
from envkit.logs.model import Raised
from envkit.logs.tracebacks import innermost, own_frame
from envkit.rules import Fix

_PLACEHOLDER = re.compile(r"<(a )?([a-z]+)>")
_SUGGESTION = re.compile(r"Did you (?:mean:|forget to import) '\w+'\?")
# The part of a message in which its author says what to do.
_INSTRUCTION = re.compile(
    r"(?:\b(?:[Pp]lease|Make sure|Consider|Try|Use|Set|[Yy]ou (?:should|must|need to|can|may want to))"
    r"|(?<=[.!;] )(?:Add|Call|Change|Check|Convert|Decrease|Delete|Disable|Either|Enable|Ensure|Increase|Install|Pass"
    r"|Provide|Reduce|Remove|Run|Specify|Update|Upgrade|Verify)) \S.*"
)
# Advice on reporting an error, or on getting a longer traceback, does not fix it.
_IS_NO_FIX = re.compile(r"report|an issue|contact|HYDRA_FULL|TRACEBACK|LAUNCH_BLOCKING|USE_CUDA_DSA|TORCH_LOGS|VERBOSE")
# What to check for the exceptions whose class alone says what went wrong.
_BY_CLASS = {
    "AssertionError": "the assertion does not hold: check the values that it tests, and the options that set them",
    "IndexError": "the index is outside the sequence: check that the data is not empty or shorter than expected",
    "JSONDecodeError": "the text is not valid JSON: check that the file is whole and not empty",
    "MemoryError": "ask for more memory, or load the data in smaller parts",
    "NotImplementedError": "this case is not implemented: choose an option that is, or add it",
    "RecursionError": "the function calls itself without end: break the cycle",
    "StopIteration": "the iterator ran out: check that the data is not empty, or start it again for the next epoch",
    "UnicodeDecodeError": "the file is not in that encoding: check the file, or pass encoding= to open",
    "UnicodeEncodeError": "the output cannot hold that character: export PYTHONUTF8=1, or pass encoding= to open",
    "ZeroDivisionError": "the divisor is zero: check for an empty data set or batch",
}
# What to do about a message of unknown wording, by what it speaks of. The first that fits is used.
_BY_TOPIC = {
    r"(?P<what>[\w.]*_\w+|[`'\"][\w.]+[`'\"]) (?:\w+ ){0,3}?(?:should|must|has to|needs to) be (?P<wanted>[^,;]{1,80}?)"
    r"(?:[,;.](?: |$)| but |$)": "change the option or the code that gives <what>, so that it is <wanted>",
    r"^[Ee]xpected (?P<wanted>[^,;]{1,80}?),? (?:but )?(?:got|found|received):? (?P<given>[^;]{1,60}?)\.?$": (
        "the call needs <wanted>, and gets <given>: change the argument, or the option that sets it"
    ),
    r"(?i)(?:implemented|supported|available|requires?)\b.{0,30}\b(?P<what>CUDA|cuDNN|NCCL|torch|Python)\b"
    r"\D{0,20}(?P<version>\d+\.\d+)": "use <what> <version> or later, or turn off the feature that needs it",
    r"(?P<who>[\w.]+) does(?: not|n't) support (?P<what>[^.,;]{1,60})": (
        "do without <what>, or replace <who> with something that supports it"
    ),
    r"(?i)^missing (?:attribute|key|option|parameter|field) (?P<name>\S+)": (
        "add <name> to the config or the arguments that this line reads, or correct the name"
    ),
    r"(?i)\bdtype|scalar ?type|data type": "a value has the wrong dtype: cast it to the one that the error expects",
    r"(?i)(?:same|different|on|expected) devices?\b": "move the value to the device that the error expects, with .to()",
    r"(?i)shapes?\b|\bsizes?\b|\bn?dim(?:s|ensions?|ensional)?\b|\b\dD\b|rearrange|square matri": (
        "an input has the wrong shape: print the shapes on this line, and reshape it to the one that the error expects"
    ),
    r"(?:requires?|needs?|must (?:provide|specify|pass)) (?P<what>(?:an?|the) .{1,60}?)(?:[.,;](?: |$)|$)": (
        "provide <what>, or turn off the option that needs it"
    ),
    r"(?i)already (?:been )?(?P<state>initiali[sz]ed|registered|defined|started|running|patched|called|set)\b": (
        "this runs a second time, when it is already <state>: do it only once, or undo the first time before it"
    ),
    r"(?i)not (?:yet |been )*(?P<state>initiali[sz]ed|fitted|started|built|loaded)\b": (
        "the object is used before it is <state>: move the call that does that above this line"
    ),
    r"(?i)\bout of (?:range|bounds?)\b|\bexceeds?\b|\btoo (?:large|long|big|small|short)\b": (
        "a value is beyond the limit that the error names: change the option or the data that gives it, or the limit"
    ),
    r"(?i)^(?:unknown|unrecognized|unsupported|invalid) |not (?:a valid|supported|recognized)|must be one of": (
        "replace the value that the error names with one that the code supports, in the options, the config or the call"
    ),
}


class _Mistake(msgspec.Struct, forbid_unknown_fields=True, frozen=True):
    """One entry of mistakes.toml, whose header describes the fields."""

    error: str
    fix: str
    source: str = ""


@cache
def _mistakes() -> list[_Mistake]:
    text = Path(__file__).with_suffix(".toml").read_text(encoding="utf-8")
    return msgspec.convert(tomli.loads(text)["mistake"], list[_Mistake])


def _message(raised: Raised) -> str:
    if not raised.kind:
        return quoted(raised.line.text, 400)
    before, stated, message = raised.line.text.partition(f"{raised.kind}: ")
    return quoted(message if stated or before.rstrip(":").endswith(raised.kind) else before, 400)


def specific_fix(raised: Raised) -> Fix | None:
    """Return a fix that names what is wrong, if the exception has the wording of a common mistake."""
    stated = f"{raised.kind}: {_message(raised)}".removesuffix(": ")
    frame = innermost(raised.frames)
    source = quoted(frame.source) if frame else ""
    for mistake in _mistakes():
        if (error := re.search(mistake.error, stated)) and (code := re.search(mistake.source, source)):
            fix = Fix.say(_filled(mistake.fix, error.groupdict() | code.groupdict()))
            suggestion = _SUGGESTION.search(stated)
            return fix + Fix.say(f"Python suggests: {suggestion[0]}") if suggestion else fix
    return None


def _filled(template: str, values: dict[str, str]) -> str:
    def value(found: re.Match[str]) -> str:
        text = values[found[2]]
        return f"{'an' if text[0] in 'aeioAEIO' else 'a'} {text}" if found[1] else text

    return _PLACEHOLDER.sub(value, template)


def general_fix(raised: Raised, package: str) -> Fix:
    """Return a fix for an exception of unknown wording. `package` raised it, or is empty if the program did."""
    said, own = quoted(_message(raised), 200), own_frame(raised.frames)
    lines = (quoted(raised.line.text, 1000), *map(quoted, raised.more[:2]))
    instruction = next(filter(None, map(_INSTRUCTION.search, lines)), None)
    if said and instruction and not _IS_NO_FIX.search(instruction[0]):
        return Fix.say(f"do as the error says: {quoted(instruction[0], 200)}")
    if said and own and not package and own.source.startswith(("raise ", "assert ")):
        return Fix.say(f"the program's own check stopped it; change the option or the input that it objects to: {said}")
    for pattern, advice in _BY_TOPIC.items():
        if own and (found := re.search(pattern, said)):
            return Fix.say(_filled(advice, found.groupdict()))
    if raised.kind in _BY_CLASS and not (said and raised.kind in ("AssertionError", "NotImplementedError")):
        return Fix.say(_BY_CLASS[raised.kind])
    if package and not own:
        return Fix.say(f"the error is inside {package}: look for an earlier error, or try another version of it")
    target = "the code or its input"
    if package and own:
        called = raised.frames[len(raised.frames) - raised.frames[::-1].index(own) :][0].function
        # A decorator's frame has a name that the program's line does not show.
        is_telling = bool(called) and f"{called}(" in own.source
        target = f"what the program passes to {package}" + (f" through {called}()" if is_telling else "")
    return Fix.say(f"correct {target}" + (f", which fails with: {said}" if said else ""))
