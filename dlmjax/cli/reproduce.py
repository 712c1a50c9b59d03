"""Train, decode and score a study's arms, and write its tables. The same command line resumes it."""

import argparse
import shlex
from pathlib import Path

from dlmjax.cli.common import add_json_argument, print_json


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flag = parser.add_argument
    flag("study", metavar="STUDY", help="pcd, position_bias, papl, ctc_slack, distance_penalty, or your own file")
    flag("--scale", choices=["laptop", "paper"], default="laptop")
    flag("--data-dir", default="data", metavar="DIR", help="where the data sets are (default: data)")
    flag("--workdir", metavar="DIR", help="for the runs and the tables (default: runs/STUDY-SCALE)")
    flag("--table", action="append", default=[], metavar="NAME", help="only what this table needs; can be repeated")
    flag("--arm", action="append", default=[], metavar="NAME", help="only this arm, for a job array; can be repeated")
    flag("--trial", action="store_true", help="a few steps, rows and one seed, to see that everything runs")
    flag("--fetch", action="store_true", help="first download the missing data sets from their publishers")
    flag("--dry-run", action="store_true", help="list the arms, and write their configs for `dlmjax plan`")
    add_json_argument(parser)
    parser.epilog = "Change a config key in every arm with --config.KEY=VALUE, as in --config.mesh.fsdp=8."


def run(args: argparse.Namespace) -> None:
    from dlmjax.display.console import Terminal, printable
    from dlmjax.paths import as_path
    from dlmjax.studies.files import load_study

    study, name, terminal = load_study(args.study, args.scale), Path(args.study).stem, Terminal()

    from dlmjax.parallel.compile_cache import use_compile_cache
    from dlmjax.studies.configs import Configs
    from dlmjax.studies.reproduce import Reproduction
    from dlmjax.studies.tables import markdown

    data_dir, workdir = as_path(args.data_dir), as_path(args.workdir or f"runs/{name}-{args.scale}")
    job = Reproduction(Configs(study, args.overrides, args.trial), data_dir, workdir, args.table, args.arm)
    use_compile_cache()
    job.work(terminal, "Name the data's folder with --data-dir, or add --fetch. docs/studies.md lists the sets.")
    flags = [f"--config.{key}={value}" for key, value in args.overrides] + ["--trial"] * args.trial
    command = shlex.join(["dlmjax", "reproduce", args.study, "--scale", args.scale, *flags])
    results = job.report({"study": name, "scale": args.scale, "trial": args.trial, "command": command})
    if args.json:
        print_json(results)
    else:
        print(printable(markdown(results)))
    terminal.say(f"Wrote results.md, .tex, .csv and .json, and the plots, to {workdir}.")
