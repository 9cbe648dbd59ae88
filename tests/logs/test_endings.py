"""How a job ended, and which error is its root. All logs here are model-written."""

import os

import pytest

from envkit.api import explain
from tests.support import envkit, envkit_json, write

STEPS = "".join(f"step {number} loss 2.{number}\n" for number in range(1, 31))
BARS = "".join(f"\r {n}%|#| {n}/100 [00:{n:02}<01:00, 1.0it/s]" for n in range(1, 41)) + "\n"
FULL_BAR = "".join(f"\r {n}0%|#| {n}/10 [00:{n:02}<01:00, 1.0it/s]" for n in range(1, 11)) + "\n"
TIME_LIMIT = "slurmstepd: error: *** JOB 7 ON n1 CANCELLED AT 2025-01-01T10:00:00 DUE TO TIME LIMIT ***\n"
EXITED = "srun: error: n1: task 0: Exited with exit code 1\n"


def traceback(exception, where="<module>", prefix=""):
    lines = ["Traceback (most recent call last):", f'  File "/p/a.py", line 1, in {where}', "    f()", exception]
    return "".join(f"{prefix}{line}\n" for line in lines)


def report_on(tmp_path, text, **options):
    return explain(write(tmp_path / "job.log", text.encode()), **options)


CRASH, HANDLED = traceback("KeyError: 'label'"), traceback("OSError: bad image", "load")
OPENING = "PID: 7\nReading the configuration\nLooking for graphics cards\nThe network has many layers\n"
REFUSED = "main.py: error: unrecognized arguments: --fast\n"
SAMPLES, WANDB = "reading a sample\n" * 300, "wandb: Waiting for W&B process to finish... "
OUTCOMES = {
    "the launcher says so": (f"{STEPS}[launch.py:1:main] Process 7 exits successfully.\n", "finished"),
    "the program says so": (f"{STEPS}Training complete\n", "finished"),
    "the last epoch": ("Epoch 9/10 loss 2\nEpoch 10/10 loss 1\n", "finished"),
    "a closing summary": (f"{STEPS}Test accuracy: 0.93\n", "finished"),
    "the job script prints the date": (f"{STEPS}Tue Mar 19 09:46:51 UTC 2024\n", "finished"),
    "the date comes before any work": ("loading\nTue Mar 19 09:46:51 UTC 2024\n", "no-ending"),
    "a table of results for LaTeX": (f"{STEPS}Test results\n& 77.5 & 84.1 \\\\\n", "finished"),
    "Ctrl-C, then a run that crashes": (traceback("KeyboardInterrupt") + BARS + CRASH, "failed"),
    "Ctrl-C, then buffered steps and an echo": (traceback("KeyboardInterrupt") + STEPS + CRASH, "cancelled"),
    "the last step of a counter with any name": ("E 9/10 | loss: 0.9\nE10/10 | loss: 0.8\n", "finished"),
    "an early step of such a counter": ("E 2/10 | loss: 0.9\nE 3/10 | loss: 0.8\n", "no-ending"),
    "the program catches Ctrl-C and saves": (f"{STEPS}Training interrupted by user\nsaved a.pt\n", "cancelled"),
    "an import fails, and a new run finishes": (
        CRASH.replace("f()", "import torch") + f"{STEPS}Test accuracy: 0.93\n",
        "finished",
    ),
    "an error that it has often survived": (f"{STEPS}ERROR: cannot score sample 3\n" * 5, "no-ending"),
    "an error inside logging": (
        f"{STEPS}Training complete\n--- Logging error ---\n{traceback('TypeError: bad format', 'emit')}Call stack:\n"
        "  File \"/p/a.py\", line 3, in <module>\n    main()\nMessage: 'Total :'\nArguments: (5,)\n",
        "finished",
    ),
    "a table of results": (f"{STEPS}model   top   rest\nsmall   0.71   0.93\n", "finished"),
    "a table before the last epoch": ("Epoch 1/9 loss 3\nEpoch 2/9 loss 2\nsmall   0.71   0.93\n", "no-ending"),
    "a site's statistics": (f"{STEPS}=== JOB_STATISTICS ===\n= Node list : n1\n", "finished"),
    "a crash, then a run that starts alike and finishes": (
        f"{OPENING}{CRASH}{OPENING}{STEPS}Test accuracy: 0.9\n",
        "finished",
    ),
    "a crash, then output from its own buffer": (f"{CRASH}{OPENING}{STEPS}Test accuracy: 0.9\n", "failed"),
    "a crash, then another rank's first lines": (f"{OPENING * 2}{CRASH}{OPENING}{STEPS}Test accuracy: 0.9\n", "failed"),
    "a crash, then a run that reaches its limit": (f"{OPENING}{CRASH}{OPENING}{TIME_LIMIT}", "timed-out"),
    "Ctrl-C, then a run that cannot import": (
        traceback("KeyboardInterrupt") + traceback("ModuleNotFoundError: No module named 'torch'"),
        "failed",
    ),
    "a task of asyncio fails, and the job is stopped": (
        f"Task exception was never retrieved\nfuture: <Task finished>\n{HANDLED}{TIME_LIMIT}",
        "timed-out",
    ),
    "a script marks its last step as failed": (
        f"{STEPS}\u274c No results\n",
        "failed",
    ),
    "glog's error with a year": (f"{STEPS}E20250101 10:00:00 7 a.py:1] the run broke\n", "failed"),
    "it stops early": ("Ep 1/9 loss 2\nEp 2/9 loss 1\nEarly stopping (no improvement for 5 epochs)\n", "finished"),
    "a row of scores": (f"{STEPS}|  a | b |\n| 74.72 | 33.32 |\n+---+\n", "finished"),
    "results as JSON": (f'{STEPS}{{\n  "n": 1\n}}\n', "finished"),
    "a config as JSON": ('{\n  "n": 1\n}\n', "no-ending"),
    "a loop of errors that reaches its end": ("ERROR: chunk 7 was refused\n" * 200 + "Job finished\n", "finished"),
    "a loop of errors that stops": ("ERROR: chunk 7 was refused\n" * 200, "failed"),
    "no time is left": (
        "[02/14 08:00:00 d2]: eta: 0:00:09 iter: 10\n[02/14 08:00:09 d2]: eta: 0:00:00 iter: 20\n",
        "finished",
    ),
    "a date is no counter": (
        "[02/02 08:00:00 d2]: eta: 0:00:19 iter: 10\n[02/02 08:00:09 d2]: eta: 0:00:09 iter: 20\n",
        "no-ending",
    ),
    "the last epoch, counted from 0": ("Epoch 1/2\ntrain epoch 0: 1.5\nEpoch 2/2\ntrain epoch 1: 1.2\n", "finished"),
    "each run of a sweep stops early": ("Ep 1/9 loss 2\nEp 2/9 loss 1\nEarly stopping\na\nb\nc\nd\n" * 5, "finished"),
    "a worker reports SIGTERM": (f"{STEPS}== worker received signal SIGTERM!\n", "cancelled"),
    "submitit reports success": (f"{STEPS}submitit INFO (12:00) - Job completed successfully\n", "finished"),
    "submitit reports a failure": (f"{STEPS}Submitted job triggered an exception\n", "failed"),
    "a step with a rate is no bar that is drawn again": (
        "".join(f"step {n}/9 loss 2 (7.8 it/s)\n" for n in range(1, 10)),
        "finished",
    ),
    "a long table after the training": (f"{STEPS}Training complete\n" + "| a | b |\n" * 200, "finished"),
    "an error in the epilogue of a completed job": (f"{STEPS}State{' ' * 15}: COMPLETED\nError: no data\n", "finished"),
    "a caught exception at a low log level": (
        f"{FULL_BAR}INFO - 'Net' object has no attribute 'query'\nINFO - Total running time: 5\n",
        "failed",
    ),
    "a caught exception that is skipped": (f"{STEPS}skipping a: list index out of range\nDone\n", "finished"),
    "a caught exception after a save": ("Saved a.json\nAn unexpected error occurred: timeout\n", "failed"),
    "a tool gives up": ("Could not locate the index\n", "failed"),
    "a tool goes on": (f"Could not locate the index\n{STEPS}Training complete\n", "finished"),
    "a signal handler reports Ctrl-C": (f"{STEPS}Interrupt signal received, exiting\n", "cancelled"),
    "refused arguments, then a long run": (f"{REFUSED}{SAMPLES}Saved a.pkl\n", "finished"),
    "refused arguments, then the script's last words": (f"{REFUSED}Saved a.pkl\n", "failed"),
    "a package logs what it caught while it was imported": (
        f"ERROR: no GPU library\n{CRASH.replace('/p/', '/e/site-packages/fast/')}{TIME_LIMIT}",
        "timed-out",
    ),
    "a run that cannot compile, between a crash and a run that finishes": (
        CRASH + '  File "a.py", line 1\n    f(\nSyntaxError: invalid syntax\n' + STEPS + "Training complete\n",
        "finished",
    ),
    "a crash, then a run whose wandb reports success": (f"{CRASH}{SAMPLES}{WANDB}(success).\n", "finished"),
    "a crash, then its own wandb's last words": (f"{CRASH}{SAMPLES}{WANDB}(failed 1).\n", "failed"),
    "the date after much output": (f"{SAMPLES}Tue Mar 19 09:46:51 UTC 2024\n", "finished"),
    "the time that the run took": (f"{STEPS}--- 3137.8 seconds ---\n", "finished"),
    "the time that each step takes": ("".join(f"step {n}\ntime: 1.{n}\n" for n in range(30)), "no-ending"),
    "it is killed in the middle of a line": (f"{STEPS}step 31 loss 2.9Killed\n", "failed"),
    "MPICH cannot start the program": ("execvp error on file a.out (Permission denied)\n", "failed"),
    "it stops at a task that is not the last": ("Total time: 9.5\ntask 1 / 20\ntask 2 / 20\n", "no-ending"),
    "the last task": ("task 1 of 2\ntask 2 of 2\n", "finished"),
    "a signal that the job does not handle": (f"{STEPS}User defined signal 2\n", "cancelled"),
    "LSF's report of a later job": ("TERM_RUNLIMIT: job killed\nsorting\nSuccessfully completed.\n", "finished"),
    "LSF's report of an earlier job": ("Successfully completed.\nsorting\nTERM_RUNLIMIT: job killed\n", "timed-out"),
    "all the input is processed": (f"{STEPS}All files processed.\n", "finished"),
    "rich's full bar": (f"{STEPS}100% \u2501\u2501 5,000/5,000 [ 0:26:35 < 0:00:00 ]\n", "finished"),
    "rich's unfinished bar": (f"{STEPS}40% \u2501\u2501 2,000/5,000 [ 0:26:35 < 0:40:00 ]\n", "no-ending"),
    "it just stops": (STEPS, "no-ending"),
    "it stops in a bar": (BARS, "no-ending"),
    "it stops after loading": ("Loading shards: 100%|#| 2/2 [00:01<00:00, 1.0it/s]\nloading data done\n", "no-ending"),
    "it stops after a periodic save": ("step 1\nsaved a1.pt\nstep 2\nsaved a2.pt\n", "no-ending"),
    "it stops early, after a summary": ("Epoch 2/10 loss 2\nTest accuracy: 0.5\n", "no-ending"),
    "the last of the planned epochs": ("Namespace(epochs=3)\nepoch 2 loss 2\nepoch 3 loss 1\n", "finished"),
    "an earlier epoch than planned": ("Namespace(epochs=9)\nepoch 2 loss 2\nepoch 3 loss 1\n", "no-ending"),
    "it stops after a validation inside an unfinished loop": (f"{BARS}{FULL_BAR}", "no-ending"),
    "it stops after a validation in an early epoch": (f"Epoch 1/9\n{FULL_BAR}Epoch 2/9\n{FULL_BAR}", "no-ending"),
    "the last epoch's validation": (f"Epoch 1/2\n{FULL_BAR}Epoch 2/2\n{FULL_BAR}", "finished"),
    "a step on the line of a full bar": (f"{FULL_BAR.rstrip()}Step: 10, Loss: 0.5\n", "finished"),
    "a bar that ran once": (FULL_BAR, "finished"),
    "a bar that may start again": (FULL_BAR * 3, "no-ending"),
    "it stops in a series of scores": ("".join(f"lr: 0.1, acc: 0.{n}\n" for n in range(40)), "no-ending"),
    "it stops after a periodic score": (f"{STEPS}Test accuracy: 0.5\n" * 12, "no-ending"),
    "the score that closes each run": ("Running on a split\nTest accuracy: 0.5\n" * 12, "finished"),
    "it stops at a counter with no name": (
        "Val: [10/99] eta: 0:05 acc: 0.5\nVal: [20/99] eta: 0:04 acc: 0.6\n",
        "no-ending",
    ),
    "it stops at a counter before a loss": (
        "".join(f"[{n}/15] - Training loss: 1.{n}\n[{n}/15] - Epoch took 6{n} seconds\n" for n in (1, 2)),
        "no-ending",
    ),
    "it stops one short, counting from 1": ("".join(f"Epoch {n}/25 loss 2\n" for n in range(1, 25)), "no-ending"),
    "the last epoch, counting from 0": ("".join(f"Epoch {n}/25 loss 2\n" for n in range(25)), "finished"),
    "it stops in a list of settings": ('"max_epoch": 5\n"min_len": 8\n', "no-ending"),
    "more work is announced after a score": (f"{STEPS}Test accuracy: 0.93\nBuilding the next task...\n", "no-ending"),
    "the best epoch is named after the last": (
        "".join(f"Epoch {n}/3\nbest_metric_epoch: 1\n" for n in (1, 2, 3)),
        "finished",
    ),
    "a test after early stopping": (f"{BARS}Early stopping at epoch 4\n{FULL_BAR}Test accuracy: 0.9\n", "finished"),
    "a closing line in another language": (f"{STEPS}Работа завершена\n", "finished"),
    "a run after a cancelled one": (
        TIME_LIMIT + "".join(f"Epoch {n}/70 loss 2\n" for n in range(1, 71)),
        "finished",
    ),
    "Slurm cleans up": (f"{STEPS}slurmstepd: error: Unable to move pid 7 to init root cgroup /sys\n", "finished"),
    "the last of two counters with no name": ("[8/10][4/5] loss_d: 1\n[9/10][4/5] loss_d: 1\n", "finished"),
    "the Trainer's table of metrics": (f"{STEPS}***** eval metrics *****\n" + "  a = 1\n" * 20, "finished"),
    "the Trainer's last scores": (
        STEPS + "{'train_runtime': 1, 'epoch': 5.0}\n" + "{'eval_runtime': 2, 'epoch': 5.0}\n" * 4,
        "finished",
    ),
    "the loop goes on after a save": (
        "".join(f"loss: 0.{n}\n" for n in range(30)) + "saved a\nloss: 0.1\n",
        "no-ending",
    ),
    "frames and a message with no class": (
        '  File "/p/a.py", line 1, in <module>\n    raise ValueError(\nThe columns are wrong\n',
        "failed",
    ),
    "a save at the last step": (
        "".join(f"step {n}/9\nstored step {n}\n" for n in range(1, 10)),
        "finished",
    ),
    "a save at an earlier step": ("".join(f"step {n}/9\nstored step {n}\n" for n in range(1, 6)), "no-ending"),
    "a counter on a line of its own": ("".join(f"<{n}/9>\nacc: 0.{n}\n" for n in range(1, 10)), "finished"),
    "it stops while saving": (f"{STEPS}Saving the model...\n", "no-ending"),
    "it stops after a library's advice": ("You should set the matmul precision on this A100\n", "no-ending"),
    "work goes on after wandb's farewell": ("wandb: Find logs at: a\n" + "loss: 0.5\n" * 9, "no-ending"),
    "the next command has started": (f"{STEPS}Training complete\nStarting the evaluation\n", "no-ending"),
    "Ctrl-C at DeepSpeed's launcher": ("Killing subprocess 7\nMain process received SIGINT, exiting\n", "cancelled"),
    "early stopping": (f"{STEPS}Early stopping at epoch 30\n", "finished"),
    "wandb's own trouble": (f"{STEPS}wandb: ERROR Error while calling W&B API\nwandb: Find logs at: a\n", "finished"),
    "a warning's source code": (f"{STEPS}a.py:1: FutureWarning: old\n  results = total(1)\n", "no-ending"),
    "SIGTERM in a data loader": (
        traceback("RuntimeError: worker (pid 1) is killed by signal: Terminated."),
        "cancelled",
    ),
    "it stops in its only epoch": ("Epoch 1/1:  6%|#| 51/900 [04:39<77:33, 5.48s/it]\n", "no-ending"),
    "a second run stops": (f"{STEPS}Training complete\n{BARS}", "no-ending"),
    "a time limit": (STEPS + TIME_LIMIT, "timed-out"),
    "PBS's time limit": ("=>> PBS: job killed: walltime 61 exceeded limit 60\n", "timed-out"),
    "Ctrl-C": (traceback("KeyboardInterrupt"), "cancelled"),
    "kill": (f"{STEPS}Terminated\n", "cancelled"),
    "a crash": (STEPS + CRASH, "failed"),
    "a crash, and then a hang": (STEPS + CRASH + TIME_LIMIT, "failed"),
    "a crash, and the script says done": (f"{CRASH}Job finished\n", "failed"),
    "a crash above its own buffered output": (f"{CRASH}{STEPS}Training complete\n", "failed"),
    "a handled exception": (f"{HANDLED}{STEPS}Training complete\n", "finished"),
    "a handled exception, then the time limit": (f"{HANDLED}reading\nsorting\nmerging\n" * 5 + TIME_LIMIT, "timed-out"),
    "an exception that main logs before it exits": (f"{STEPS}{HANDLED}Job finished\n", "failed"),
    "a restart that finishes": (f"{CRASH}{EXITED}{STEPS}Training complete\n", "finished"),
    "a retried connection": (
        f"{STEPS}WARNING:urllib3:Retrying after ConnectionResetError(104, 'Connection reset by peer')\nDone\n",
        "finished",
    ),
    "a module that was not needed": ("Lmod has detected the following error: x\na\nb\nc\nDone\n", "finished"),
}


@pytest.mark.parametrize("kind", OUTCOMES)
def test_the_outcome(tmp_path, kind):
    text, outcome = OUTCOMES[kind]
    report = report_on(tmp_path, text)
    assert (report.outcome, report.ok) == (outcome, outcome in ("finished", "no-ending"))


def test_a_log_that_just_stops_is_not_ok():
    assert envkit("explain", "-", stdin=STEPS).out.splitlines()[-1].startswith("NO ENDING SEEN")
    run = envkit_json("explain", "-", stdin=STEPS)
    assert (run.status, run.report["outcome"], run.statuses) == (0, "no-ending", {"logs": "skipped"})


def test_a_command_that_died_before_the_job_finished_is_a_warning(tmp_path):
    (finding,) = report_on(tmp_path, f"{CRASH}{BARS}Training complete\n").findings
    assert (finding.rule, finding.severity, finding.line) == ("rank-crashed", "warning", 4)


def test_an_option_that_ran_as_a_command_is_a_warning_even_after_success(tmp_path):
    (finding,) = report_on(tmp_path, f"{STEPS}Training complete\na.sh: line 9: --seed: command not found\n").findings
    assert (finding.rule, finding.severity) == ("broken-line-continuation", "warning")


def test_a_loss_that_stays_nan(tmp_path):
    diverged = "".join(f"step {number} loss nan\n" for number in range(40, 50))
    assert [(f.rule, f.severity) for f in report_on(tmp_path, STEPS + diverged).findings] == [
        ("loss-diverged", "error")
    ]
    assert not report_on(tmp_path, diverged + STEPS).findings


@pytest.mark.slow
@pytest.mark.parametrize("count", [5100, 100_000])
def test_no_number_of_harmless_tracebacks_hides_the_fatal_one(tmp_path, count):
    harmless = "".join(f"{HANDLED}step {number} loss 2\n" for number in range(count))
    teardown = "n1:7:7 [0] NCCL INFO [Service thread] Connection closed by localRank 0\n" * 5000
    (finding,) = report_on(tmp_path, harmless + CRASH + teardown).findings
    assert (finding.line, finding.evidence[-1]) == (count * 5 + 4, "KeyError: 'label'")


@pytest.mark.slow
def test_a_new_kind_of_error_is_found_between_two_floods(tmp_path):
    before = f"{HANDLED}step 1 loss 2\n" * 40_000
    after = "[rank1]: RuntimeError: Connection reset by peer\n" * 100_000
    assert report_on(tmp_path, before + CRASH + after).findings[0].line == 200_004


@pytest.mark.parametrize("stamp", ["2025-01-01 {}:00,1 ERROR", "E0101 {}:00.1", "[{}:00]", "Jan  1 {}:00"])
def test_the_root_is_the_earliest_across_files(tmp_path, stamp):
    for rank, time, exception in ((0, "10:09", "ValueError: late"), (7, "10:00", "KeyError: 'first'")):
        write(tmp_path / f"rank{rank}.log", f"{stamp.format(time)} stopping\n{traceback(exception)}")
    root = explain(tmp_path).findings[0]
    assert (root.subject, root.evidence[-1]) == ("rank 7", "KeyError: 'first'")


def test_the_root_needs_no_signature_and_beats_a_later_one_that_has(tmp_path):
    text = traceback("Odd: first") + traceback("FileNotFoundError: [Errno 2] No such file or directory: 'out.pt'")
    assert report_on(tmp_path, text).findings[0].evidence[-1] == "Odd: first"


def test_a_ray_tasks_own_exception_is_the_root(tmp_path):
    task = '  File "/p/task.py", line 9, in run\n    g()\nKeyError: 1\n'
    (finding,) = report_on(tmp_path, traceback("ray.exceptions.RayTaskError(KeyError): ray::run()") + task).findings
    assert "raised KeyError at /p/task.py:9" in finding.message


def test_a_message_behind_a_long_line_is_quoted(tmp_path):
    assert "TIME LIMIT" in report_on(tmp_path, "metric 1 " * 200 + TIME_LIMIT).findings[0].evidence[0]


def test_in_a_log_that_was_appended_to_the_last_run_counts(tmp_path):
    opening, second = "Using the config of experiment 7\n", traceback("ValueError: second")
    findings = report_on(tmp_path, opening + CRASH + opening + second).findings
    assert [(f.severity, f.evidence[-1]) for f in findings] == [
        ("error", "ValueError: second"),
        ("warning", "KeyError: 'label'"),
    ]
    next_command = second.replace("a.py", "evaluate.py")
    assert report_on(tmp_path, opening + CRASH + opening + next_command).findings[0].evidence[-1] == "KeyError: 'label'"
    assert report_on(tmp_path, CRASH + TIME_LIMIT + TIME_LIMIT.replace("JOB 7", "JOB 8")).outcome == "timed-out"


def test_interleaved_ranks_are_pulled_apart(tmp_path):
    first, second = traceback("KeyError: 'x'", prefix="[rank1]: "), traceback("OSError: Broken pipe", "g", "[rank0]: ")
    mixed = "".join(a + b for a, b in zip(second.splitlines(True), first.splitlines(True), strict=True))
    assert report_on(tmp_path, mixed).findings[0].subject == "rank 1"
    assert report_on(tmp_path, traceback("KeyErrorKeyError: : 'x''x'")).findings[0].evidence[-1] == "KeyError: 'x'"


@pytest.mark.parametrize("last_words", ["the corpus has no shards", "ERROR: the corpus has no shards"])
def test_with_only_a_launchers_exit_line_the_last_words_are_quoted(tmp_path, last_words):
    (finding,) = report_on(tmp_path, f"{STEPS}{last_words}\n{EXITED}").findings
    assert finding.rule == "unknown-failure"
    assert last_words in finding.evidence
    assert "not in this log" not in f"{finding.message} {finding.fix}"


@pytest.mark.parametrize("ending", ["", TIME_LIMIT])
def test_a_stale_op_lock_in_the_environment_explains_a_silent_job(tmp_path, records, ending):
    records.pip("torch", "2.5.0")
    options = {"stdin": f"building the model\n{ending}", "env": {"TORCH_EXTENSIONS_DIR": tmp_path / "ops"}}
    arguments = ("explain", "-", "-p", records.prefix)
    assert "jit-stale-lock" not in dict(envkit_json(*arguments, **options).problems)
    os.utime(write(tmp_path / "ops/cpu_adam/lock", ""), (0, 0))
    assert [rule for rule, _ in envkit_json(*arguments, **options).problems] == ["jit-stale-lock"]
    options["stdin"] = STEPS + ending
    assert "jit-stale-lock" not in dict(envkit_json(*arguments, **options).problems)


@pytest.mark.parametrize("column", [281, 990, 3990, 65_500])
def test_a_secret_is_hidden_before_its_line_is_cut(tmp_path, monkeypatch, column):
    secret = "correct-horse-battery-staple-2025"
    monkeypatch.setenv("HUB_TOKEN", secret)
    line = "ValueError: ".ljust(column, "x") + secret + " y" * 3000
    assert "correct-h" not in repr(report_on(tmp_path, traceback(line) + traceback("OSError: " + "z" * 80 + secret)))


def test_a_password_in_a_url_is_hidden(tmp_path):
    assert "s3cr" not in repr(report_on(tmp_path, traceback("ValueError: bad https://ada:s3cr/et@hub.example/a")))


def test_a_long_symptom_is_cut_between_words(tmp_path):
    (finding,) = report_on(tmp_path, CRASH + traceback("ValueError: " + "elephant " * 40)).findings
    assert finding.symptoms[0].endswith("elephant ... (line 8)")


def test_a_folder_of_jobs_has_a_line_for_each_grouped_by_cause(tmp_path):
    oom = traceback("torch.OutOfMemoryError: CUDA out of memory")
    for number, text in enumerate([oom, "Training complete\n", CRASH, oom, STEPS, ""], 101):
        write(tmp_path / f"slurm-{number}.out", text)
    write(tmp_path / "slurm-105.err", TIME_LIMIT)
    run = envkit_json("explain", tmp_path)
    assert list(run.statuses) == ["101", "104", "103", "105", "106", "102"]
    assert (run.statuses["106"], run.statuses["102"], run.report["outcome"]) == ("skipped", "passed", None)
    assert run.problems == [
        ("cuda-oom", "2 jobs, such as 104"),
        ("rank-crashed", "job 103"),
        ("slurm-time-limit", "job 105"),
    ]


def test_with_no_argument_the_newest_job_is_read(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for time, (name, text) in enumerate({"slurm-9.out": STEPS, "slurm-8.err": CRASH, "slurm-8.out": STEPS}.items()):
        os.utime(write(tmp_path / name, text), (time, time))
    write(tmp_path / "install.log", "Done\n")
    report = explain()
    assert (report.outcome, report.compared_with) == (
        "failed",
        ("slurm-8.err, slurm-8.out (the newest job in this folder)",),
    )
    assert envkit_json("explain", stdin="Training complete\n", cwd=tmp_path).report["outcome"] == "finished"


@pytest.mark.parametrize(("line", "root"), [(9, "ValueError: second"), (1, "KeyError: 'label'")])
def test_a_program_that_was_edited_between_two_crashes_ran_twice(tmp_path, line, root):
    second = traceback("ValueError: second").replace("line 1,", f"line {line},")
    assert root in report_on(tmp_path, CRASH + second).findings[0].evidence


def test_a_checkpoint_for_another_number_of_ranks(tmp_path):
    error = (
        "ZeRORuntimeException: The checkpoint being loaded used a DP world size of 9 but the current world size is 7."
    )
    assert "resume with 9 ranks" in report_on(tmp_path, traceback(error)).findings[0].fix


@pytest.mark.parametrize(
    ("ending", "outcome", "rule", "advice"),
    [
        ("=>> PBS: job killed: cput 70 exceeded limit 60", "timed-out", "slurm-time-limit", "-l cput="),
        ("=>> PBS: job killed: vmem 9kb exceeded limit 8kb", "failed", "host-oom", "#PBS -l"),
        ("=>> PBS: job killed: ncpus 7.9 exceeded limit 1 (sum)", "failed", "too-few-cpus", "ncpus="),
        ("   Exit Status:        -29 (Job failed)", "timed-out", "slurm-time-limit", "-l walltime="),
        ("   Exit Status:        271 (Linux Signal 15)", "cancelled", "job-cancelled", "qstat"),
        ("   Exit Status:        0", "finished", None, ""),
        ("TERM_MEMLIMIT: job killed after reaching LSF memory usage limit.", "failed", "host-oom", "bsub -M"),
        ("TERM_RUNLIMIT: job killed.\nExited with exit code 140.", "timed-out", "slurm-time-limit", "bsub -W"),
        ("TERM_CPULIMIT: job killed.", "timed-out", "slurm-time-limit", "bsub -c"),
        ("TERM_OWNER: job killed by owner.\nExited with exit code 130.", "cancelled", "job-cancelled", "bhist"),
        ("TERM_PREEMPT: job killed after preemption.", "cancelled", "job-cancelled", "not preempted"),
        ("Successfully completed.", "finished", None, ""),
    ],
)
def test_pbs_and_lsf_endings_get_a_fix_in_their_own_words(tmp_path, ending, outcome, rule, advice):
    report = report_on(tmp_path, f"{STEPS}{ending}\n")
    assert (report.outcome, [finding.rule for finding in report.findings]) == (outcome, [rule] if rule else [])
    assert all(advice in finding.fix and "sacct" not in finding.fix for finding in report.findings)


def test_the_exception_below_a_very_long_traceback_is_read(tmp_path):
    frames = '  File "/p/a.py", line 2, in f\n    g()\n  File "/p/a.py", line 4, in g\n    f()\n' * 500
    text = traceback("RecursionError: too deep").replace("RecursionError", f"{frames}RecursionError")
    text += "the script goes on\n" * 30_000
    assert "RecursionError: too deep" in report_on(tmp_path, text).findings[0].evidence
