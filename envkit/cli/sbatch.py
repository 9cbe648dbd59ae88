from difflib import get_close_matches
from pathlib import Path
from typing import Annotated, Any

from typer import Context, Option
from typer.core import TyperCommand

from envkit.cli import options
from envkit.cli.output import console, write
from envkit.errors import EnvkitError
from envkit.jobs.launchers.names import Launcher

# An unknown option that is this similar to one of envkit's is a typo. None of sbatch's own options is so similar.
_TYPO = 0.9


class Parser(TyperCommand):
    """Sorts the arguments into envkit's own, sbatch's, and the command after `--`."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        end = args.index("--") if "--" in args else len(args)
        known = {name for parameter in self.get_params(ctx) for name in parameter.opts}
        ours, theirs = [], []
        waiting = args[:end]
        while waiting:
            word = waiting.pop(0)
            # -p is a partition for sbatch, and a prefix for envkit. A path tells them apart.
            word = "--prefix" if word == "-p" and waiting and Path(waiting[0], "bin").is_dir() else word
            if word.partition("=")[0] in known:
                ours.append(word)
                if waiting and "=" not in word and word not in ("--help", "--end-on-hang"):
                    ours.append(waiting.pop(0))
            elif word.startswith("--") and (meant := get_close_matches(word.partition("=")[0], known, 1, _TYPO)):
                raise EnvkitError(f"sbatch has no option {word}; did you mean {meant[0]}?")
            else:
                theirs.append(word)
        ctx.meta.update(sbatch_options=theirs, command=args[end + 1 :])
        return super().parse_args(ctx, ours)


def sbatch(
    context: Context,
    nodes: Annotated[str | None, Option("--nodes", "-N", metavar="N", help="Default: 1.")] = None,
    gpus_per_node: Annotated[
        str | None,
        Option(metavar="[TYPE:]N", help="Default: 1. --gres, --gpus and --gpus-per-task work as in sbatch."),
    ] = None,
    launcher: Annotated[
        Launcher, Option(help="srun starts one task for each GPU, with no launcher.")
    ] = Launcher.TORCHRUN,
    prefix: Annotated[Path | None, Option(help="A conda environment or a venv. Default: the active one.")] = None,
    name: Annotated[str | None, Option(help="A conda environment, by name.")] = None,
    image: Annotated[Path | None, Option(help="An Apptainer image, in place of an environment.")] = None,
    pack: options.Pack = None,
    modules: Annotated[
        list[str] | None, Option("--module", metavar="NAME", help="A module for the job to load. May be repeated.")
    ] = None,
    timeout: Annotated[int, Option(metavar="MINUTES", min=1, help="For the rendezvous and for collectives.")] = 30,
    deepspeed_config: Annotated[Path | None, Option(help="For accelerate, which then uses DeepSpeed.")] = None,
    watch: options.Watch = None,
    end_on_hang: options.EndOnHang = False,
    output: Annotated[Path | None, Option("-o", help="The script to write. Default: standard output.")] = None,
) -> None:
    """Print a job script for the command after --. Other options become #SBATCH lines.

    Example: envkit sbatch --nodes 2 --gpus-per-node 4 --time 8:00:00 --prefix ~/envs/train -- train.py --lr 1e-4
    """
    from envkit.commands.sbatch import sbatch

    given = {"--nodes": nodes, "--gpus-per-node": gpus_per_node}
    script = sbatch(
        console(),
        context.meta["command"],
        [*(f"{name}={value}" for name, value in given.items() if value is not None), *context.meta["sbatch_options"]],
        launcher=launcher.value,
        timeout_minutes=timeout,
        prefix=prefix,
        name=name,
        image=image,
        pack=pack,
        modules=modules or (),
        deepspeed_config=deepspeed_config,
        watch=watch,
        end_on_hang=end_on_hang,
        output=output,
    )
    if not output:
        write(script)
