from envkit.cli import options
from envkit.cli.output import finish


def diff(
    locks: options.Locks = None,
    stack: options.Stack = None,
    prefix: options.Prefix = None,
    name: options.Name = None,
    only: options.Only = None,
    skip: options.Skip = None,
    deep: options.Deep = False,
    strict: options.Strict = False,
    output_format: options.OutputFormat = options.Format.text,
) -> None:
    """Compare an environment with a lock. Changes nothing.

    Checks: packages, files, imports, linking, host.

    Example: envkit diff conda-lock.yml requirements.txt --prefix ~/envs/train
    """
    from envkit import api

    report = api.diff(
        *locks or (), stack=stack, prefix=prefix, name=name, only=only or (), skip=skip or (), deep=deep, strict=strict
    )
    finish(report, output_format)
