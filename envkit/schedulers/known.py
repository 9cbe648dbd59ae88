"""The schedulers that envkit knows."""

from envkit.schedulers.interface import Scheduler
from envkit.schedulers.lsf import Lsf
from envkit.schedulers.pbs import Pbs
from envkit.schedulers.slurm.scheduler import Slurm

SLURM = Slurm()
SCHEDULERS: tuple[Scheduler, ...] = (SLURM, Pbs(), Lsf())
