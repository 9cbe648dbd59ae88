"""Reads a job's ordinary output: what each line shows about how far the job has come."""

import re

from envkit.logs.model import Stage

# These patterns are matched against the line in lower case.
_BAR = re.compile(r"\d ?(?:it/s|s/it|batch/s|s/batch|step/s|s/step)\b|\d%(?:\|| \u2501)|\?it/s")
_STEP = re.compile(
    r"(?:\b|_)(?:step|epoch|iter(?:ation)?|batch|episode|update|round|tick|ep)s?\W{0,4}\d|\d+/\d+ \[[=>.]+\]"
    r"|\d/\d+\](?: ?\[ *\d+/|\W+(?:eta|loss))|\bit \d+\]|\[ *\d+ ?/ ?\d+(?: \( *\d+%\))?\].*\bloss"
    r"|^\W+\d+ ?/ ?\d+\W+$|\b(?:task|fold|trial|run|file|chunk|shard|sample|image) \d+ ?(?:/|of) ?\d+\W*$"
)
# The best epoch so far, or a limit on the epochs, says nothing about the present one.
_OTHER_STEP = re.compile(
    r"(?:best[\w ]{0,20}?|(?:max|warmup|start|every_n(?:_train)?)_)(?:step|epoch|iter(?:ation)?)s?\W{0,4}\d+"
    r"|epochs': \d+"
)
_METRIC = re.compile(r"(?:\b|_)(?:loss|lr|ppl|acc(?:uracy)?|reward)\W{1,4}\d")
# A metric belongs to a step if a counter with its total comes before any other number, whatever the step is called.
_COUNTER_AT_START = re.compile(r"(?!.*(?:correct|acc\w*|score)\W*\d+ ?/)\D{0,60}\d+ ?/ ?\d+(?![\d/.])")
# A line that lists settings, such as "epochs: 3" or "lr=1e-4", is not progress.
_SETTING = re.compile(
    r"namespace\(|arguments\(|^\++ |^epoch +=| --\w|\w \.{6}|^\W*[\w.]*(?:steps|epochs|lr|batch)\W+[\d.e-]+\W*$"
)
_PREPARATION = re.compile(
    r"\b(?:load|download|fetch|tokeniz|resolv|extract|initiali[sz]|import|build|compil|install|prepar|preprocess|pars"
    r"|warm.?up|set.?up|captur|cach|generating \w+ split|map\b|filter\b|init\b|init_|dataset|sanity)"
)
_BAD_NEWS = re.compile(r"fail|error|\bnot\b|unsuccess|abort|(?:status|code)\W{1,3}[1-9]")
_SUCCESS = re.compile(
    r"exits successfully|\bstate\W{1,30}completed|^successfully completed\.$|worker group successfully finished"
    r"|\bsubmitit .*job completed successfully"
    r"|\b(?:exit|return)[ _]?(?:code|status)\W{1,12}0\b(?!:[1-9])|with (?:status|code)\W{1,3}0\b"
)
_OVER = r"(?:complete|finish|done\b|succeeded|ended\b)"
# "Finished" and "saved" in Chinese, Japanese, Korean, Russian, Spanish, Portuguese, French, Italian and German.
_OVER_OR_SAVED_ABROAD = (
    r"完成|结束|保存|完了|終了|완료|종료|저장|заверш[её]н|сохран[её]н|finalizad[oa]|terminad[oa]|conclu[ií]d[oa]|guardad[oa]"
    r"|\bsalv[oa]s?\b|terminé|sauvegardé|completat[oa]|abgeschlossen|gespeichert"
)
_WORK = (
    r"(?:train(?:ing)?|(?:fine.?|pre.?)(?:tun|train)ing|eval(?:uation)?|test(?:ing)?|inference|experiment|benchmark)s?"
)
_COMPLETE = re.compile(
    rf"\b{_WORK}\W{{1,2}}(?:is |has |was |process |run |successfully )*{_OVER}|\b(?:finished|completed|done|end of)"
    rf" (?:with |the |all )?{_WORK}\b|train_runtime|`trainer.fit` stopped|\ball (?:\w+ ){{0,2}}(?:{_OVER}|processed)"
    r"|\d epochs completed"
    r"|early.?stop(?!.*(?:counter|patience\W+\d))\w*(?:\W*$|\W+(?:at|trigger|after|no impr))"
    r"|(?:训练|测试|评估)(?:完成|结束)|^fit profiler report|\btraining stops\b"
    r"|^\*{5} \w+ metrics \*{5}|\b(?:extraction|optimi[sz]ation) complete"
)
_EXIT = re.compile(
    rf"\b(?:job|script|run|task|program)\b.{{0,40}}\b(?:{_OVER}|ends\b)|\b{_OVER}\w*\W{{1,3}}(?:at|on|job)\b"
    rf"|^\W*(?:echo\W+)?(?:{_OVER}\w*|end|fin|success)\W*$"
    r"|\b(?:end|finish)(?:ing)?[ _]?(?:time|date|of job)\b|^end\w*\W+\w"
    r"|^wandb: (?:find logs at|synced |run summary|you can sync|waiting for w&b process to finish)"
    r"|^wandb: .*view run .* at:"
    r"|destroy_process_group\(\) was not called|process group has not been destroyed|destroy complete"
    r"|^real\s+\d+m|\d+maxresident|job[ _](?:statistics|wall-clock|epilog)|resources? us(?:age|ed)|epilog"
    r"|^\W*(?:\w+ ){0,2}exiting\W*$"
    # slurmstepd complains of these while it cleans up after the job script has ended.
    r"|to init root cgroup|error unlocking cgroup"
)
_SUMMARY = re.compile(
    rf"\b{_OVER}|\bsuccess|\b(?:saved?|saving|written|wrote|writing|stored|exported|elapsed|took)\b|{_OVER_OR_SAVED_ABROAD}"
    r"|\b(?:total|training|run|execution|wall|cpu)[ _-]?time"
    r"|^\W*(?:(?:time|duration)\b[^\d]{0,14}[\d.:]+ ?\w*|[\d.]+ (?:seconds|minutes|hours))\W*$"
    r"|\btime (?:taken|used|cost|spent)|\b(?:eval|predict)_\w+(?: +=|':)"
    r"|(?:\b|_)(?:acc|accura\w+|f1|m?iou|dice|dsc|m?ap(?=[\d@:])|psnr|ssim|r?mse|mae|fid|[wc]er|perplexity|ppl|ndcg|bleu"
    r"|rouge\w*|au(?:ro)?c|precision|recall|scores?|throughput)(?![a-z]).*\d"
    r"|(?:\b|_)(?:final|average|avg|mean|best|test|overall)(?:\b|_).*\d\.\d|\b(?:final|test|evaluation) results?\b"
    r"|^\W*(?:pass|passed|all tests passed)\b|\b0 failed\W*$|\d passed.* in \d"
    # A row of a table of results: a name, and columns with at least two decimal numbers.
    r"|^[| ]*[a-z][^ |]*(?: [^ |]+){0,2}(?:[ |]{2,}[^ |]+){0,3}?(?:[ |]{2,}-?\d+\.\d+%?){2}(?![\w.])"
    r"|^\|(?: +\d+\.\d+ +\|){2,}$"
)
# These words also occur while a job is starting, so they close a log only after training.
_WEAK_SUMMARY = re.compile(
    r"\b(?:total|overall|average|avg|mean|final|best|test(?:ing)?|results?|summary)(?:\b|_)|^\}$"
)
_START = re.compile(
    r"(?:^\W*|[-:|\]] )(?:start(?:ing)?(?![ _]?(?:time|date))|running|launching|loading(?! best)|begin(?:ning)?)\b"
    r"|\] cmd = |setting ds_accelerator|namespace\(|tracking run with wandb"
)
_DATE = re.compile(r"(?:Date: *)?(?:Mon|Tue|Wed|Thu|Fri|Sat|Sun),? [\w ]{6,12} \d\d:\d\d:\d\d [\w +-]{2,14}")


def stage_of(text: str) -> tuple[Stage | None, bool]:
    """Return what a line of ordinary output shows, if anything, and whether it is a progress bar."""
    text = text[:400].lower()
    if text.startswith("wandb: "):
        # wandb also prints the last loss and step after a crash.
        return (Stage.EXIT if _EXIT.search(text) else None), False
    if _BAR.search(text):
        return (None if _PREPARATION.search(text) else Stage.STEP), True
    if _SUCCESS.search(text):
        return Stage.SUCCESS, False
    if _SETTING.search(text) and not text.startswith("+ echo"):
        return (Stage.START if _START.search(text) else None), False
    if text.startswith("{'eval_"):
        # The Trainer's scores name the epoch, although they may come after the training.
        return Stage.SUMMARY, False
    is_step = _STEP.search(text) and _STEP.search(_OTHER_STEP.sub("", text))
    if says_complete(text) and (not is_step or "train_runtime" in text or "best" in text):
        return Stage.COMPLETE, False
    if is_step:
        return Stage.STEP, False
    if _EXIT.search(text):
        return Stage.EXIT, False
    if _METRIC.search(text):
        return (Stage.STEP if _COUNTER_AT_START.match(text) else Stage.METRIC), False
    if may_be_summary(text) and not _PREPARATION.search(text) and not _BAD_NEWS.search(text):
        return Stage.SUMMARY, False
    return (Stage.START if _START.search(text) else None), False


def says_complete(text: str) -> bool:
    return bool(_COMPLETE.search(text) and not _BAD_NEWS.search(text))


def is_summary(text: str) -> bool:
    return bool(_SUMMARY.search(text))


def may_be_summary(text: str) -> bool:
    return bool(_SUMMARY.search(text) or _WEAK_SUMMARY.search(text))


def announces_work(text: str) -> bool:
    return bool(_START.search(text))


def is_date(line: str) -> bool:
    """Tell whether the whole line is the output of the command `date`."""
    return bool(_DATE.fullmatch(line.strip()))
