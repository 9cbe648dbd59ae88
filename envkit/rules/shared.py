"""Rules that more than one package raises or refers to. A fault has one rule, whichever command finds it."""

from envkit.rules import Family, Rank, Rule

MASTER_ADDR_LOCALHOST = Rule(
    id="master-addr-localhost",
    family=Family.JOBS,
    meaning="The main address of a job on several nodes is loopback, or resolves to it.",
    harm="Each node connects to itself, so the ranks never meet.",
    remedy="Use the first name that `scontrol show hostnames` prints, or that node's own address.",
)
CONDA_NOT_INITIALIZED = Rule(
    id="conda-not-initialized",
    family=Family.JOBS,
    meaning="`conda activate` runs in a shell that has not sourced conda's shell hook.",
    harm="It fails, and the job goes on with another Python.",
    remedy="Source `etc/profile.d/conda.sh` first.",
)
CONTAINER_NO_GPU = Rule(
    id="container-no-gpu",
    family=Family.JOBS,
    meaning="The container runs without `--nv` or `--gpus`, or the flag comes after the image's name.",
    harm="torch sees no GPU.",
    remedy="Put the flag before the image.",
)
BF16_UNSUPPORTED_GPU = Rule(
    id="bf16-unsupported-gpu",
    family=Family.JOBS,
    meaning="The job uses bf16 on a GPU older than Ampere, such as V100 or T4.",
    harm="The job stops when it starts training.",
    remedy="Use fp16, or newer GPUs.",
)
JIT_STALE_LOCK = Rule(
    id="jit-stale-lock",
    family=Family.HOST,
    meaning="A killed build left its lock file in torch's extension cache. A running build is not an error.",
    harm="Every rank waits for it forever, and prints nothing.",
    remedy="Delete the lock file when no build is running.",
)
NCCL_TCP_FALLBACK = Rule(
    id="nccl-tcp-fallback",
    family=Family.CLUSTER,
    severity="warning",
    meaning="The nodes have InfiniBand, RoCE, Slingshot or EFA, but NCCL uses TCP between them.",
    harm="The job runs, but its communication is many times slower, and NCCL prints no warning.",
    remedy="Run `envkit doctor --only host.fabric` on a compute node. It names the setting or library at fault.",
)
NCCL_PLUGIN_FAILED = Rule(
    id="nccl-plugin-failed",
    family=Family.HOST,
    meaning="NCCL's network plugin is missing, does not load, is for another NCCL, or finds no provider in libfabric.",
    harm="With `NCCL_NET` set, NCCL refuses to start. Without it, NCCL falls back to TCP.",
    remedy="Load the site's plugin and its libfabric. If the environment has a libfabric, lock it with `--mpi site`.",
)
NCCL_SOCKET_INTERFACE = Rule(
    id="nccl-socket-interface",
    family=Family.HOST,
    meaning=(
        "NCCL or gloo is told to use, or picks, a network interface that is absent or does not reach the other nodes."
    ),
    harm="The first collective fails or hangs.",
    remedy="Set `NCCL_SOCKET_IFNAME` to the interface that joins the nodes, or unset a stale value.",
)
NCCL_DEBUG_INVALID = Rule(
    id="nccl-debug-invalid",
    family=Family.HOST,
    meaning="`NCCL_DEBUG` is not VERSION, WARN, INFO, ABORT or TRACE.",
    harm="NCCL logs nothing, just when the log is wanted.",
    remedy="`export NCCL_DEBUG=INFO`.",
)
MIXED_MPI = Rule(
    id="mixed-mpi",
    family=Family.LINKING,
    rank=Rank.LOADED_LIBRARIES,
    meaning="Parts of two MPIs load into one process, or `OPAL_PREFIX` makes Open MPI load another's plugins.",
    harm="MPI aborts while starting, or its ranks do not find each other.",
    remedy="Keep one MPI: unload the module, or build mpi4py against it.",
)
MPI_INIT_FAILED = Rule(
    id="mpi-init-failed",
    family=Family.LINKING,
    meaning=(
        "MPI cannot start: its libraries do not fit together, or a variable asks for a component or fabric that "
        "is absent."
    ),
    harm="DeepSpeed falls back to MPI when no launcher has set the ranks, so even a one-GPU job aborts.",
    remedy=(
        "Either fix MPI as the finding says, or start the job with `torchrun`, `deepspeed` or `accelerate "
        "launch`, so that MPI is never used."
    ),
)
GLIBC_TOO_OLD = Rule(
    id="glibc-too-old",
    family=Family.LINKING,
    rank=Rank.SYSTEM_LIBRARIES,
    meaning="A package needs a newer glibc than the host has.",
    harm="It cannot load, and glibc cannot be upgraded without root.",
    remedy="Use the Apptainer image, or `envkit lock --glibc VERSION`.",
)
EXTENSION_TORCH_MISMATCH = Rule(
    id="extension-torch-mismatch",
    family=Family.LINKING,
    meaning="A compiled extension, such as flash-attn or torchvision, was built for another torch.",
    harm="Its import fails with an undefined symbol.",
    remedy="Install its build for this torch, or build it again with `--no-build-isolation --no-cache-dir`.",
)
EXTENSION_PYTHON_MISMATCH = Rule(
    id="extension-python-mismatch",
    family=Family.LINKING,
    meaning="A package's compiled modules are for another version of Python.",
    harm="Python does not see them.",
    remedy="Install the package again with this Python.",
)
SYMBOL_UNDEFINED = Rule(
    id="symbol-undefined",
    family=Family.LINKING,
    meaning="A compiled file needs a symbol that is missing from the library that gets loaded.",
    harm="The two come from different builds, and the import fails.",
    remedy="Reinstall the package that the finding names.",
)
PACKAGE_MISSING = Rule(
    id="package-missing",
    family=Family.PACKAGES,
    rank=Rank.PACKAGES,
    meaning="The lock lists a package that is not installed.",
    harm="Whatever needs it fails, often deep inside a job.",
    remedy="Run `envkit sync`.",
)
PIP_OVERWROTE_CONDA = Rule(
    id="pip-overwrote-conda",
    family=Family.PACKAGES,
    rank=Rank.RECORDS,
    meaning="pip installed a package on top of conda's copy.",
    harm="conda still lists its own version, and the files may be a mixture of both.",
    remedy="Run `envkit sync`. With no lock, uninstall pip's copy and reinstall conda's.",
)
NUMPY2_INCOMPATIBLE = Rule(
    id="numpy2-incompatible",
    family=Family.PACKAGES,
    meaning="A package made for NumPy 1 runs with NumPy 2.",
    harm="It cannot convert NumPy arrays, or its import crashes.",
    remedy="Install `numpy<2`, or upgrade the package: torch to 2.3, DeepSpeed to 0.14.4.",
)
PYDANTIC_MISMATCH = Rule(
    id="pydantic-mismatch",
    family=Family.PACKAGES,
    meaning="The major version of pydantic does not fit DeepSpeed's.",
    harm="DeepSpeed fails on import, or when it reads its config.",
    remedy="Install the pydantic that this DeepSpeed requires, or upgrade both.",
)
PYTHON_BROKEN = Rule(
    id="python-broken",
    family=Family.IMPORTS,
    rank=Rank.STARTUP,
    meaning="The environment's Python does not start, or does not see its own packages.",
    harm="Nothing runs.",
    remedy="Unset `PYTHONHOME`, correct `PYTHONPATH`, or run `envkit sync`, as the finding says.",
)
USER_SITE_LEAK = Rule(
    id="user-site-leak",
    family=Family.IMPORTS,
    rank=Rank.STARTUP,
    meaning="Packages in `~/.local` are imported in place of the environment's or the image's.",
    harm="One `pip install --user` changes every environment of that Python version.",
    remedy="`export PYTHONNOUSERSITE=1`, or uninstall the copy in `~/.local`.",
)
NCCL_P2P_HANG = Rule(
    id="nccl-p2p-hang",
    family=Family.LOGS,
    meaning="The first collective hangs on every rank of a node, or access between its GPUs fails.",
    harm="With ACS or the IOMMU on, copies between GPUs can be lost with no error.",
    remedy="Try `NCCL_P2P_DISABLE=1`. If that helps, the administrators can turn ACS off.",
)
MPI_SLURM_PMI = Rule(
    id="mpi-slurm-pmi",
    family=Family.LOGS,
    meaning="MPI and Slurm have no process-management interface in common.",
    harm="MPI aborts, or each task runs alone as rank 0 of 1.",
    remedy="Use `srun --mpi=pmix` for Open MPI and `--mpi=pmi2` for MPICH, or the MPI's own `mpirun`.",
)
MASTER_UNREACHABLE = Rule(
    id="master-unreachable",
    family=Family.LOGS,
    meaning="A node cannot resolve or reach the rendezvous host, or ssh cannot reach a node.",
    harm="The job waits, and then times out.",
    remedy="Use the first node of the allocation, by a name that does not resolve to loopback.",
)
RENDEZVOUS_TIMEOUT = Rule(
    id="rendezvous-timeout",
    family=Family.LOGS,
    meaning="Not all nodes joined the rendezvous.",
    harm="The job waits for ten or fifteen minutes, and then fails.",
    remedy="Run `envkit lint` on the job script: the reason is nearly always there.",
)
COLLECTIVE_TIMEOUT = Rule(
    id="collective-timeout",
    family=Family.LOGS,
    meaning="A collective timed out, and no earlier failure is visible.",
    harm="A rank was slow, was stuck, or never made the call.",
    remedy="Make every rank take the same path. Raise the timeout only for a rank that is slow.",
)
UNKNOWN_FAILURE = Rule(
    id="unknown-failure",
    family=Family.LOGS,
    meaning="The job failed, for a reason that no rule knows.",
    harm="envkit can only show the first failure.",
    remedy="Start from those lines.",
)
PROBE_TIMEOUT = Rule(
    id="probe-timeout",
    family=Family.SMOKE,
    is_generic=True,
    meaning="A smoke test did not end within its time limit.",
    harm="A job would hang at the same step.",
    remedy="On a slow file system, raise `--timeout`. Otherwise the check's name says which layer hangs.",
)
MPI_SINGLETONS = Rule(
    id="mpi-singletons",
    family=Family.SMOKE,
    meaning="The world size that each rank sees is not the number of ranks that were started. Usually it is 1.",
    harm="Each trains alone, and the job exits 0.",
    remedy="Use the `mpirun` of mpi4py's own MPI, or the `srun --mpi` option that it supports.",
)
RANK_ABSENT = Rule(
    id="rank-absent",
    family=Family.SMOKE,
    meaning="One rank died, stopped, or never entered a collective that the others were in.",
    harm="In a job, the others wait out the whole timeout, and their errors hide the one at fault.",
    remedy="Exclude its node, or find what keeps that rank busy.",
)
REQUIREMENT_UNMET = Rule(
    id="requirement-unmet",
    family=Family.PACKAGES,
    meaning="An installed package needs another package that is missing or has the wrong version.",
    harm="The package fails on import, or later in the job.",
    remedy="Install a version that every package accepts. If the lock itself has the conflict, run `envkit lock`.",
)
KERNEL_CACHE_UNUSABLE = Rule(
    id="kernel-cache-unusable",
    family=Family.SMOKE,
    meaning="The cache of Triton, Inductor or MIOpen cannot be used where it lies, or ranks race on it.",
    harm="The job fails when it first compiles a kernel, which can be hours after its start.",
    remedy="Set `TRITON_CACHE_DIR` and `TORCHINDUCTOR_CACHE_DIR` to folders on the node's own disk.",
)
IMPORT_FAILED = Rule(
    id="import-failed",
    family=Family.IMPORTS,
    is_generic=True,
    meaning="An installed package does not import, for a reason that no other rule knows.",
    harm="A job that imports it fails in the same way.",
    remedy="Reinstall the package that the finding names, or correct the file or variable that it names.",
)
MODULE_NOT_FOUND = Rule(
    id="module-not-found",
    family=Family.IMPORTS,
    is_generic=True,
    meaning="A module that the program or one of its packages imports is not installed in the Python that ran.",
    harm="The job fails at that import.",
    remedy="Install the package that provides the module, or start the job with the Python that has it.",
)
API_VERSION_MISMATCH = Rule(
    id="api-version-mismatch",
    family=Family.IMPORTS,
    is_generic=True,
    meaning="The program, or one package, uses a name that the installed version of another package lacks.",
    harm="The job fails when it uses that name, even if the packages' metadata allows these versions together.",
    remedy="Upgrade the code that uses the name, or install the version of the other package that it was written for.",
)
PROGRAM_SYNTAX = Rule(
    id="program-syntax",
    family=Family.JOBS,
    meaning="The job's Python program does not compile.",
    harm="The job ends as soon as it starts.",
    remedy="Correct the line. If it is valid, the job ran an older Python than you meant.",
)
FILE_NOT_FOUND = Rule(
    id="file-not-found",
    family=Family.JOBS,
    meaning="A file or folder that the job names, such as a config or an activation script, does not exist.",
    harm="The job ends when it first opens it.",
    remedy=(
        "Correct the path. A relative path starts at the job's working folder, and the nodes must mount the file "
        "system."
    ),
)
BAD_ARGUMENTS = Rule(
    id="bad-arguments",
    family=Family.JOBS,
    meaning="The program refuses its command line: an unknown option, a missing one, or a wrong value.",
    harm="The job ends as soon as it starts.",
    remedy="Correct the argument. A variable that is not set often leaves an option without its value.",
)
PROGRAM_NOT_FOUND = Rule(
    id="program-not-found",
    family=Family.JOBS,
    meaning="The command or script that the job starts does not exist.",
    harm="The job does no work, and the script may still end with status 0.",
    remedy="Activate the environment in the job script, or correct the path.",
)
TOO_FEW_CPUS = Rule(
    id="too-few-cpus",
    family=Family.JOBS,
    severity="warning",
    meaning="The job asks for fewer CPUs on a node than it starts ranks there, or than it keeps busy.",
    harm=(
        "Where the site confines a job to its CPUs, the ranks and their data loaders take turns, and the GPUs wait. "
        "PBS may kill the job."
    ),
    remedy="Ask for several CPUs for each GPU.",
)
PORT_IN_USE = Rule(
    id="port-in-use",
    family=Family.LOGS,
    meaning="The port for the rendezvous is already in use.",
    harm="The ranks cannot meet. Either another job on the node uses the port, or this job starts two launchers there.",
    remedy="Derive the port from the job's id, and start only one launcher on each node.",
)
