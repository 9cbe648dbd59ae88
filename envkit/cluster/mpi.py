"""The check `mpi.world`: MPI ranks on different nodes must form one world."""

import os
from dataclasses import replace

from envkit import process
from envkit.cluster.launchers import NAME_FROM_SLURM
from envkit.cluster.nodes import abbreviate
from envkit.cluster.session import Session, check_report, not_reached_report, skipped_report
from envkit.rules import Fix, Report
from envkit.rules.shared import MPI_SINGLETONS, MPI_SLURM_PMI
from envkit.smoke.events import judge

_TIMEOUT = 90
# The value of `srun --mpi` that works with each family of MPI.
_PMI_OF_FAMILY = {"Open MPI": "pmix", "MPICH": "pmi2"}


def check_mpi_world(session: Session) -> Report:
    """Start one MPI rank on each node, with srun or mpirun, and check that each rank sees all the others."""
    options, launcher, nodes = session.options, session.launcher, session.fleet.alive
    first = session.facts[nodes[0]]
    fitting_pmi = (first.uses_site_mpi and options.site.mpi.srun) or _PMI_OF_FAMILY.get(first.mpi_family or "")
    pmi = options.pmi or os.environ.get("SLURM_MPI_TYPE") or fitting_pmi or "pmix"
    arguments = ["node", NAME_FROM_SLURM, f"--mpi-world={len(nodes)}"]
    if options.prefix:
        arguments.append(f"--prefix={options.prefix}")
    if options.pack:
        arguments.append(f"--pack={options.pack}")
    if not (command := launcher.mpi_command(nodes, pmi, *arguments)):
        return skipped_report(["mpi.world"], "the environment's mpirun is not available on this node")
    seconds = session.seconds_for_step(_TIMEOUT, share=0.3)
    outcome = process.run(command, timeout=seconds, env=launcher.variables, may_daemonize=True)
    if options.quick and outcome.timed_out:
        return not_reached_report(["mpi.world"])
    (result,) = judge(["mpi.world"], outcome, len(nodes))
    started_by = f"srun --mpi={pmi}" if launcher.kind == "srun" else "mpirun"
    if not (finding := result.finding):
        return check_report("mpi.world", [], f"{len(nodes)} nodes under {started_by}")

    message = f"Under {started_by}: {finding.message}"
    if launcher.kind == "srun" and (MPI_SINGLETONS.raised(finding) or MPI_SLURM_PMI.raised(finding)):
        if fitting_pmi and fitting_pmi != pmi:
            fix = Fix.run("srun", f"--mpi={fitting_pmi}")
        else:
            fix = Fix.say("start MPI programs with mpirun instead of srun")
        finding = MPI_SLURM_PMI.finding(subject="", message=message, fix=fix, evidence=finding.evidence)
    finding = replace(finding, subject=abbreviate(nodes), message=message, nodes=tuple(nodes))
    if options.quick and not session.job_uses_mpi:
        finding = replace(finding, severity="warning")
    return Report(command="cluster", checks=(result.check,), findings=(finding,))
