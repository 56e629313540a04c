"""The flags of the commands that take train's keys."""

import argparse
import shlex
from pathlib import Path


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "-m", "--multirun", action="store_true", help="sweep over values such as seed=0,1,2"
    )
    parser.add_argument(
        "--config", type=Path, metavar="FILE", help="start from a run's config.yaml, to repeat it"
    )
    parser.add_argument(
        "--config-dir",
        type=Path,
        metavar="DIR",
        help="a folder with your own configs, such as DIR/arch/NAME.yaml",
    )


def add_train_flags(parser: argparse.ArgumentParser) -> None:
    add_flags(parser)
    parser.add_argument(
        "--dry-run", action="store_true", help="list the jobs, with their FLOPs and device hours"
    )
    parser.add_argument(
        "-c",
        "--cfg",
        choices=("job", "hydra", "all"),
        help="print each job's config, or Hydra's own, and train nothing",
    )
    parser.add_argument(
        "--resolve", action="store_true", help="as in Hydra; a job's config is always resolved"
    )


def repeating(command: str, arguments: argparse.Namespace) -> str:
    """The command line that repeats this one, without setting its runs aside again."""
    flags = [
        f"--{name.replace('_', '-')}={value}"
        for name in ("config", "config_dir")
        if (value := getattr(arguments, name))
    ]
    overrides = [line for line in arguments.overrides if not line.startswith("fresh=")]
    return shlex.join(["satlab", command, "-m", *flags, *overrides])
