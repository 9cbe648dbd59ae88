"""The directives of Slurm, PBS and LSF. Slurm's are compared with the real sbatch; PBS and LSF are not run."""

import subprocess

import pytest

from envkit.api import lint
from envkit.cluster.nodes import choose_nodes
from tests.support import write

ACCEPTED = [
    *("-N 1", "-N1", "--nodes 1-2", "--ntasks-per-node 2 -c 2", "--tasks-per-node=2", "--cpus-per-t=2", "--out=a.log"),
    *("--time=90", "-t 1-00:00:00", "-t 1-12", "--time=10:30", "--time=unlimited", "--time=0-1:2"),
    *("--mem=1G", "--mem=1gb", "--mem=0", "--mem-per-cpu=100", "--mem=900MB"),
    *("--gres=gpu:1", "--gres=gpu", "--gpus-per-node=2", "-G 1", "--gres=none"),
    *("--mail-type=begin,END", "--mail-type=ALL,NOPE", "--array=0-9%2", "-a 1,3,5-9:2", "--array=[1-3]"),
    *("--exclusive", "--exclusive=user", "--requeue", "--nice", "-J 'my job'", '-J "a # b"'),
    *("-t 5 # five minutes", "-t 5#five", "--open-mode=append", "", "--export=ALL,A=b", "-Hs"),
]
REFUSED = [
    *("--cpus-per-tasks=2", "--ntasks_per_node=1", "--job_name=a", "--gpu-per-node=1", "--parition=x", "--Nodes=1"),
    *("--gpu=1", "--cpus=4", "--node=1", "--ntask=1", "--mail=me", "-j name", "-time=5", "-nodes=1", "-N=1"),
    *("--time = 5", "--time= 5", "-J my job", "-N 1 // one", "\u2013time=5", "--exclusive user", "nodes=1"),
    *("--time=1h", "--time=1:2:3:4", "--time=1.5", "--time=1:00-2", "--time=10:", "--time="),
    *("--mem=1.5G", "--mem=G", "--mem=64GiB", "--mem=6400 M", "--mem-per-cpu=-1", "--mem=1G --mem-per-cpu=1G"),
    *("-n two", "-c 1.5", "--nodes=2-1", "--nodes=a", "--ntasks-per-node=2,", "--gres=1", "-p=gpu", "--partition==gpu"),
    *("--mail-type=DONE", "--array=9-1", "--array=1..5", "--array=a", "--open-mode=new", "--time", "--hold=yes"),
]
FILES = {
    "no first line": "#SBATCH -N 1\ndate\n",
    "blank first line": "\n#!/bin/bash\n#SBATCH -N 1\ndate\n",
    "space in first line": "# !/bin/bash\n#SBATCH -N 1\ndate\n",
    "byte-order mark": "\ufeff#!/bin/bash\n#SBATCH -N 1\ndate\n",
    "DOS line endings": "#!/bin/bash\r\n#SBATCH -N 1\r\ndate\r\n",
}
TORCHRUN = "torchrun --nnodes 2 --nproc_per_node 4 --rdzv_backend c10d --rdzv_endpoint $H a.py"
PBS = "#!/bin/bash\n#PBS -l select=2:ncpus=8:ngpus=4\n#PBS -l walltime=1:00:00 -j oe\n"
TORQUE = "#PBS -l nodes=2:ppn=8:gpus=4,mem=9gb\n"
LSF = '#!/bin/bash\n#BSUB -n 16 -R "span[ptile=8]"\n#BSUB -gpu "num=4:mode=shared"\n#BSUB -W 1:00\n'


def with_directive(text):
    return f"#!/bin/bash\n#SBATCH {text}\ndate\n"


@pytest.mark.parametrize("directive", ACCEPTED)
def test_what_sbatch_accepts_is_quiet(problems, directive):
    assert problems(with_directive(directive)) == []


@pytest.mark.parametrize("directive", REFUSED)
def test_what_sbatch_refuses_is_an_error(problems, directive):
    assert set(problems(with_directive(directive))) == {"error sbatch-option-invalid"}


@pytest.mark.parametrize("name", FILES)
def test_a_file_that_sbatch_refuses(problems, name):
    assert problems(FILES[name]) == ["error script-syntax"]


@pytest.mark.cluster
def test_lint_agrees_with_the_real_sbatch(slurm, tmp_path):
    disagreements = []
    for text in [*map(with_directive, ACCEPTED + REFUSED), *FILES.values()]:
        script = write(tmp_path / "job.sh", text)
        run = slurm.finish(slurm.spawn("sbatch", "--test-only", script, stderr=subprocess.PIPE))
        if (run.status == 0) != lint(script).ok:
            disagreements.append((text, run.err))
    assert disagreements == []


@pytest.mark.parametrize(
    ("script", "wrong", "right", "problem"),
    [
        (with_directive("--flavour=large"), "--flavour", "--container-image", "warning sbatch-option-invalid"),
        (with_directive("--nodes=<NODES>"), "<NODES>", "1", "warning sbatch-option-invalid"),
        (with_directive("--mem=64"), "64", "64G", "warning sbatch-unit-missing"),
        (with_directive("--time=24:00"), "24:00", "24:00:00", "warning sbatch-unit-missing"),
        (with_directive("-t 5\n#SBATCH --time=9"), "=9", "=5", "warning sbatch-directive-ignored"),
        (with_directive("-t 5\n  #SBATCH -N 2"), "  #", "#", "warning sbatch-directive-ignored"),
        (with_directive("-J run-$NAME"), "$NAME", "1", "warning sbatch-variable-in-directive"),
        (with_directive("-o logs/%j.out"), "logs/", "", "warning file-not-found"),
        (with_directive("-o ./"), "./", "./%j.out", "error file-not-found"),
        (with_directive("-o ~/%j.out"), "~/", "", "warning file-not-found"),
        (with_directive("-N 1") + "srun --cpus-per-tasks=2 date", "tasks", "task", "error sbatch-option-invalid"),
        (with_directive("-N 1") + "srun -l -f 2 date", "-l", "$PROGRAM", "error sbatch-option-invalid"),
        (f"{PBS}{TORCHRUN}", "torchrun", "mpiexec -n 2 --ppn 1 torchrun", "error missing-srun"),
        (f"{LSF}{TORCHRUN}", "torchrun", "blaunch torchrun", "error missing-srun"),
        (f"{TORQUE}pbsdsh {TORCHRUN}", "gpus=4", "gpus=2", None),
        (f"{PBS}mpiexec {TORCHRUN.replace('node 4', 'node 8')}", "node 8", "node 4", "error more-procs-than-gpus"),
        (f"{LSF}jsrun {TORCHRUN.replace('node 4', 'node 8')}", "node 8", "node 4", "error more-procs-than-gpus"),
        (f"{PBS}mpiexec {TORCHRUN.replace('$H', 'localhost')}", "localhost", "$H", "error master-addr-localhost"),
        (f"{PBS}mpiexec {TORCHRUN}".replace("ncpus=8", "ncpus=2"), "ncpus=2", "ncpus=8", "warning too-few-cpus"),
        (f"{PBS}#PBS -l walltime=1h", "=1h", "=60:00", "error sbatch-option-invalid"),
        (f"{PBS}#PBS --time=5", "--time=5", "-N name", "error sbatch-option-invalid"),
        (f"{PBS}#PBS -l waltime=1:00", "waltime", "site_thing", "warning sbatch-option-invalid"),
        (f"{PBS}#PBS -l mem=64", "64", "64gb", "warning sbatch-unit-missing"),
        (f"{PBS}date\n#PBS -q long", "date\n", "", "error sbatch-directive-ignored"),
        (f"{PBS}#PBS -q $QUEUE", "$QUEUE", "long", "error sbatch-variable-in-directive"),
        (f"{LSF}#BSUB -W 1:00:00", "1:00:00", "60", "error sbatch-option-invalid"),
        (f"{LSF}#BSUB --gres=gpu", "--gres=gpu", "-x", "warning sbatch-option-invalid"),
        (f"{LSF}date\n#BSUB -q long", "date\n", "", "warning sbatch-directive-ignored"),
    ],
)
def test_a_mistake_and_its_correction(problems, script, wrong, right, problem):
    assert problems(script) == ([problem] if problem else [])
    assert problems(script.replace(wrong, right)) == ([] if problem else ["error more-procs-than-gpus"])


@pytest.mark.parametrize(("head", "words"), [(PBS, ("PBS", "$PBS_NODEFILE")), (LSF, ("LSF", "blaunch"))])
def test_a_finding_is_in_the_schedulers_own_words(tmp_path, head, words):
    (finding,) = lint(write(tmp_path / "job", head + TORCHRUN)).findings
    assert words[0] in finding.message and words[1] in finding.fix and " srun" not in finding.fix


def test_a_pbs_job_starts_at_home(project, problems):
    write(project / "a.py", "print(1)")
    assert problems("#PBS -q a\npython a.py") == ["warning program-not-found"]
    assert problems("#PBS -q a\ncd $PBS_O_WORKDIR\npython a.py") == []


def test_the_nodes_of_a_pbs_or_lsf_job(tmp_path, monkeypatch):
    """The variables are stand-ins, written as the schedulers' manuals describe them."""
    monkeypatch.setenv("LSB_MCPU_HOSTS", "g2 8 g1 8 ")
    assert choose_nodes(None, None) == ["g2", "g1"]
    monkeypatch.setenv("PBS_NODEFILE", str(write(tmp_path / "nodes", "x9.example\r\nx9.example\r\nx1.example\r\n")))
    assert choose_nodes(None, None) == ["x9.example", "x1.example"]
