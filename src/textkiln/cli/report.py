"""Write the report now, with whatever there is. It is safe while runs train."""

import argparse

from textkiln import store
from textkiln.cli.options import add_configfile, load_plan


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_configfile(parser)


def run(arguments: argparse.Namespace) -> None:
    from textkiln.reporting.build import write_report

    write_report(**load_plan(arguments).report_orders(is_complete=False))
    print(f"Scores: {store.SCORES}\nReport: {store.REPORT}")
