from envkit.cli import options
from envkit.cli.output import finish, progress


def smoke(
    prefix: options.Prefix = None,
    name: options.Name = None,
    only: options.Only = None,
    skip: options.Skip = None,
    build_ops: options.BuildOps = False,
    require_gpu: options.RequireGpu = False,
    timeout: options.Timeout = None,
    strict: options.Strict = False,
    output_format: options.OutputFormat = options.Format.text,
) -> None:
    """Run kernels, collectives and a DeepSpeed step in an environment.

    Checks: driver, torch, nccl, mpi, deepspeed, ops. It needs no lock.

    Example: srun --gpus=2 envkit smoke --prefix ~/envs/train --require-gpu
    """
    from envkit import api

    report = api.smoke(
        prefix=options.chosen_prefix(prefix, name),
        only=only or (),
        skip=skip or (),
        build_ops=build_ops,
        require_gpu=require_gpu,
        timeout=timeout,
        strict=strict,
        progress=progress,
    )
    finish(report, output_format)
