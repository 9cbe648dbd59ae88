from envkit.cli import options
from envkit.cli.output import finish, progress


def verify(
    locks: options.Locks = None,
    stack: options.Stack = None,
    prefix: options.Prefix = None,
    name: options.Name = None,
    environment: options.Environment = None,
    platform: options.Platform = None,
    groups: options.Groups = None,
    extras: options.Extras = None,
    show_all: options.All = False,
    only: options.Only = None,
    skip: options.Skip = None,
    build_ops: options.BuildOps = False,
    require_gpu: options.RequireGpu = False,
    timeout: options.Timeout = None,
    deep: options.Deep = False,
    strict: options.Strict = False,
    output_format: options.OutputFormat = options.Format.text,
) -> None:
    """Run diff, then smoke, and give one verdict.

    Example: envkit verify --prefix ~/envs/train
    """
    from envkit import api

    report = api.verify(
        *locks or (),
        stack=stack,
        environment=environment,
        platform=platform,
        groups=groups or (),
        extras=extras or (),
        prefix=options.chosen_prefix(prefix, name),
        only=only or (),
        skip=skip or (),
        build_ops=build_ops,
        require_gpu=require_gpu,
        timeout=timeout,
        deep=deep,
        strict=strict,
        progress=progress,
    )
    finish(report, output_format, show_all)
