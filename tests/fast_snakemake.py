"""Snakemake, polling Slurm twice a second in place of every few minutes."""

import asyncio

import snakemake.cli
from snakemake_interface_executor_plugins.executors.remote import RemoteExecutor

RemoteExecutor.sleep = lambda self: asyncio.sleep(0.5)
snakemake.cli.main()
