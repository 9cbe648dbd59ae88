"""IBM Spectrum LSF. Its releases add options, and sites rewrite requests, so few refusals here are certain."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby

from envkit.schedulers.interface import Argument, Refusal, Scheduler, Setting, Submission

_NEED_A_VALUE = """
    a alloc_flags app b C c clusters cn_cu cn_mem core_isolation csm cwd D data datagrp E e env eo Ep eptl ext extsched
    F f freq G g gpu hostfile i is J Jd jobaff jsdl jsm json k L ln_mem ln_slots Lp M m mig n network nnodes notify o oo
    outdir P p pack Q q R rnc S s sla smt sp stage step_cgroup T t U u v W w wa We wt yaml
""".split()
_FLAGS = "ar B datachk H h hl I Ip IS Is ISp ISs IX K N Ne r rn ti tty ul V x XF Zs".split()
_SETTINGS = {"o": "output", "oo": "output", "e": "error", "eo": "error", "J": "job-name", "q": "partition"}
_SETTINGS |= {"cwd": "chdir", "nnodes": "nodes", "u": "mail-user", "P": "account"}
# For each option: a pattern for its value, and the same in words.
_FORMS = {
    "W": (r"(\d+:)?\d+(/\S+)?", "minutes or HOURS:MINUTES, with no seconds"),
    "n": (r"\d+(, ?\d+)?", "a number, or the least and the most such as 4,8"),
    "nnodes": (r"\d+", "a whole number"),
}
_VARIABLES = """
    BATCH_JID DJOB_HOSTFILE DJOB_NUMPROC DJOB_RANKFILE HOSTS JOBFILENAME JOBID JOBINDEX JOBINDEX_END JOBINDEX_STEP
    JOBNAME MAX_NUM_PROCESSORS MCPU_HOSTS OUTDIR QUEUE SUB_HOST
""".split()


class Lsf(Scheduler):
    name = "LSF"
    submit_command = "bsub"
    prefix = "#BSUB"
    stops_at_first_command = False
    submit_folder_variable = "LS_SUBCWD"
    array_variable = "LSB_JOBINDEX"
    job_variables = frozenset({"LS_SUBCWD", *(f"LSB_{name}" for name in _VARIABLES)})
    log_placeholders: Mapping[str, str] = {"LSB_JOBID": "%J", "LSB_JOBINDEX": "%I"}
    without_log_folder = "LSF may then be unable to write the log."
    first_node = '"${LSB_MCPU_HOSTS%% *}"'
    start_on_each_node = (
        "start it once on each host of $LSB_MCPU_HOSTS, with blaunch or jsrun, and pass that host's rank as --{option}"
    )

    def read_directives(self, arguments: Sequence[Argument]) -> Submission:
        submission = Submission()
        given: list[tuple[str, Argument]] = []
        for _, words in groupby(arguments, key=lambda argument: argument.line):
            given += _read_line(list(words), submission.refusals)
        submission.settings += [Setting(_SETTINGS[n], value.text, value.line) for n, value in given if n in _SETTINGS]
        submission.settings += _counts(given)
        return submission

    def nodes_of_job(self, variables: Mapping[str, str]) -> str:
        # LSB_MCPU_HOSTS has each host with its number of slots. LSB_HOSTS is not set for a large job.
        return " ".join(variables.get("LSB_MCPU_HOSTS", "").split()[::2] or variables.get("LSB_HOSTS", "").split())


def _read_line(words: list[Argument], refusals: list[Refusal]) -> Iterator[tuple[str, Argument]]:
    """Yield the name and the value of each option of one directive."""
    while words:
        word = words.pop(0)
        name = word.text[1:] if word.text.startswith("-") else ""
        value = None
        if name in _FLAGS:
            continue
        if name in _NEED_A_VALUE:
            value = words.pop(0) if words else None
        elif re.match(r"""[A-Za-z][^A-Za-z]|[qRJ].""", name) and name[0] in _NEED_A_VALUE:
            name, value = name[0], word._replace(text=name[1:])
        else:
            if word.is_known:
                message = f"'{word.text}' is neither an option of bsub nor the value of one."
                fix = "write an option with one dash and its value, and quote a value that has spaces"
                refusals.append(Refusal(line=word.line, option=word.text, message=message, fix=fix, is_certain=False))
            return
        if not value:
            message = f"-{name} has no value, so bsub refuses it."
            refusals.append(Refusal(line=word.line, option=word.text, message=message, fix="give it a value"))
        elif name in _FORMS and value.is_known and not re.fullmatch(_FORMS[name][0], value.text):
            message, fix = f"bsub refuses '{value.text}' for -{name}.", f"give {_FORMS[name][1]}"
            refusals.append(Refusal(line=word.line, option=f"-{name}", message=message, fix=fix))
        else:
            yield name, value


def _counts(given: Sequence[tuple[str, Argument]]) -> Iterator[Setting]:
    """Yield the numbers of nodes, CPUs and GPUs that follow from -n, -R and -gpu."""
    last = dict(given)
    requirements = " ".join(value.text for name, value in given if name == "R")
    if (slots := last.get("n")) and re.fullmatch(r"\d{1,6}", slots.text):
        tile = re.search(r"\bptile=([1-9]\d{0,5})\b", requirements)
        on_one_host = re.search(r"\bhosts=1\b", requirements) or slots.text == "1"
        if tile or on_one_host:
            per_node = min(int(tile[1]), int(slots.text)) if tile else int(slots.text)
            yield Setting("nodes", str(math.ceil(int(slots.text) / max(per_node, 1))), slots.line)
            yield Setting("mincpus", str(per_node), slots.line)
    # The count is for each host, unless it is written as num=2/task.
    if (gpu := last.get("gpu")) and (count := re.search(r"\bnum=(\d+)(?:/host)?(?::|$)", gpu.text)):
        yield Setting("gpus-per-node", count[1], gpu.line)
