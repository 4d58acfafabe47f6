"""A real Slurm cluster for one test, with a controller that runs the workflow on it."""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from support import ROOT, beats, unavailable, wait_until

SANDBOX = ROOT / "tools/slurm-sandbox"


class Cluster:
    def __init__(self, lab, *options):
        tools = ["slurmctld", "slurmd", "munged", *(["slurmdbd"] if "--accounting" in options else [])]
        if os.geteuid() or not all(shutil.which(tool, path="/usr/sbin:/usr/bin") for tool in tools):
            unavailable(f"root and {', '.join(tools)}")
        self.lab, self.controllers = lab, []
        (lab.path / "controller.log").touch()
        self.path = Path(tempfile.mkdtemp(prefix="slurm-", dir="/tmp"))  # short, as it holds sockets
        subprocess.run([SANDBOX, "up", self.path, *options], check=True, stdout=subprocess.DEVNULL)
        self.environment = os.environ | {
            "SLURM_CONF": f"{self.path}/etc/slurm.conf",
            "PATH": f"{self.path}/bin:{os.environ['PATH']}",
        }

    def close(self):
        for controller in self.controllers:
            controller.kill()
        subprocess.run([SANDBOX, "down", self.path], check=True)
        print(
            (self.path / "log/slurmctld.log").read_text(),
            self.log,
            *(path.read_text() for path in self.lab.path.glob("results/logs/slurm/**/*.log")),
        )
        shutil.rmtree(self.path)

    def run(self, *command):
        return subprocess.check_output(command, env=self.environment, text=True)

    def cli(self, *words):
        self.lab.save()
        command = [sys.executable, "-m", "textkiln", *words, "--configfile", "config.yaml"]
        return subprocess.run(command, env=self.environment, capture_output=True, text=True)

    def crash(self, node):
        self.run(SANDBOX, "crash", self.path, node)

    def start(self, *targets):
        polling = ["--slurm-init-seconds-before-status-checks", "1", "--seconds-between-status-checks", "1"]
        launcher = [sys.executable, str(Path(__file__).with_name("fast_snakemake.py"))]
        command = self.lab.command(*targets, "--profile", str(ROOT / "profiles/slurm"), *polling, launcher=launcher)
        with (self.lab.path / "controller.log").open("a") as log:
            self.controllers.append(subprocess.Popen(command, env=self.environment, stdout=log, stderr=log))
        return self.controllers[-1]

    @property
    def log(self):
        return (self.lab.path / "controller.log").read_text()

    def jobs(self, rule="train_run"):
        """What scontrol says of each job of a rule, oldest first."""
        lines = self.run("scontrol", "--oneliner", "show", "job").splitlines()
        jobs = [dict(field.partition("=")[::2] for field in line.split()) for line in lines]
        return sorted(
            (job for job in jobs if f"rule_{rule}_" in job.get("Comment", "")), key=lambda job: int(job["JobId"])
        )

    def training(self, beyond=0):
        """Wait until all ranks are past a step. Gives their beats."""

        def ready():
            now = beats(self.lab)
            return now if now and all(beat["step"] > beyond and not beat["ending"] for beat in now.values()) else None

        return wait_until(ready, self.controllers[-1])
