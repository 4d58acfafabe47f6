"""Show the training examples of any step, decoded and with their noise."""

import argparse

from textkiln.cli.options import add_configfile, load_plan, positive, require_run
from textkiln.errors import UserError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run")
    parser.add_argument("--step", type=positive, help="by default the run's first")
    parser.add_argument("--examples", type=positive, default=3, metavar="N", help="how many to show; 3 by default")
    parser.add_argument("--sort", choices=("loss", "odd"), help="to explain a spike: show the likely causes first")
    add_configfile(parser)


def run(arguments: argparse.Namespace) -> None:
    plan = load_plan(arguments)
    name = require_run(plan, arguments.run)
    if not (resolved := plan.with_shards(name)):
        raise UserError(f"The examples of {name} are not built yet. Run `snakemake shards:{name}` first.")
    if resolved.settings.engine != "textkiln":
        raise UserError(f"{name} is trained by {resolved.settings.engine}, which draws its own order and noise.")
    from textkiln.reporting.preview import preview

    for line in preview(resolved, arguments.step or resolved.origin_step + 1, arguments.examples, arguments.sort):
        print(line)
