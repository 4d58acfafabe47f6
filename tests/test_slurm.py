"""The workflow on a real Slurm cluster. Wherever a run goes on, it must end as an unbroken one does."""

import os
import re
import signal
from pathlib import Path

import pytest
from cluster import Cluster
from support import assert_identical, beats, metrics, on_ranks, paced, state, train, wait_until

from textkiln.files import read_record

pytestmark = pytest.mark.slow

TWO_NODES = {"nodes": 2, "ranks_per_node": 1, "cpus_per_node": 1, "memory": "4G"}


@pytest.fixture
def cluster(lab):
    clusters = []

    def up(*options):
        clusters.append(Cluster(lab, *options))
        return clusters[-1]

    yield up
    for one in clusters:
        one.close()


def slow_run(lab, saving=None, **resources):
    """A run that does not end until the file `hurry` exists."""
    resources = TWO_NODES | {"env": paced()} | resources
    lab.add_run(steps=50, checkpoint=saving or {}, validation={"every_steps": 20}, resources=resources).make("shards")


def launches(lab):
    record = lab.folder().record
    return read_record(record)["launches"] if record.exists() else []


def next_launch(lab, slurm, count):
    """Wait until launch number `count` has trained its seven steps."""
    wait_until(lambda: len(launches(lab)) >= count, slurm.controllers[-1])
    return slurm.training(launches(lab)[-1]["from_step"] + 7)


def finish_as_if_unbroken(lab, slurm, ranks=2):
    Path("hurry").touch()
    assert slurm.controllers[-1].wait(400) == 0
    on_ranks(ranks, train, unbroken := lab.resolve(folder="unbroken"), None)
    assert_identical(state(lab.folder()), state(unbroken))
    assert metrics(lab.folder()) == metrics(unbroken)


def assert_no_step_lost(lab):
    *stops, _ = history = launches(lab)
    assert {launch["ending"] for launch in stops} <= {"stopped", "finished"}
    assert [launch["to_step"] for launch in stops] == [launch["from_step"] for launch in history[1:]]


def test_the_whole_workflow_runs_on_two_by_two_ranks_with_all_that_a_job_can_ask_for(lab, cluster):
    slurm = cluster("--accounting")
    slurm.run("sacctmgr", "-i", "add", "account", "lab")
    slurm.run("sacctmgr", "-i", "add", "user", "root", "account=lab")
    Path("site.yaml").write_text("account: lab\ncpu: {partition: scavenge}\ngpu: {partition: main, qos: normal}\n")
    Path("wrap").write_text('#!/bin/sh\necho "$(hostname) $GREETING $MODULE" >> wrapped\nexec "$@"\n')
    Path("wrap").chmod(0o755)
    asked = {
        "nodes": 2,
        "gpus_per_node": 2,
        "gpu_type": "a6000",
        "cpus_per_node": 2,
        "memory": "5G",
        "runtime": "1:30:00",
    }
    asked |= {"constraint": "a100|a6000", "mail_user": "lab@example.org", "mail_type": "END"}
    asked |= {"env": {"GREETING": "a $b;"}, "setup": ["export MODULE=loaded"], "prefix": "./wrap"}
    lab.add_run(milestones=[3], resources=asked, evaluation={"resources": {"gpus_per_node": 1}})
    controller = slurm.start()
    wait_until(lambda: slurm.jobs("read_files"), controller)
    Path("config.yaml").write_text("runs: [ a typo made while jobs queue")
    assert controller.wait(600) == 0

    _, job = slurm.jobs()
    assert job["StartTime"] < slurm.jobs("evaluate_model")[0]["EndTime"], "training goes on while a milestone is scored"
    expected = {"NumNodes": "2", "NumTasks": "2", "CPUs/Task": "2", "MinMemoryNode": "5G", "TimeLimit": "01:30:00"}
    expected |= {"Partition": "main", "Account": "lab", "QOS": "normal", "Features": "a100|a6000", "Requeue": "1"}
    assert {key: job[key] for key in expected} == expected
    assert job["TresPerNode"].endswith("gpu:a6000:2")
    assert "tiny@6" in job["Comment"]
    assert [(job["NumNodes"], job["TresPerNode"][-1]) for job in slurm.jobs("evaluate_model")] == [("1", "1")] * 2
    assert [(job["Partition"], job["Account"]) for job in slurm.jobs("encode_shards")] == [("scavenge", "lab")]
    assert not slurm.jobs("link")
    assert "lab@example.org" in (slurm.path / "log/mail.log").read_text()
    assert set(Path("wrapped").read_text().splitlines()) == {"n3 a $b; loaded", "n4 a $b; loaded"}
    assert all(f"\ntiny,{step},test,all,loss," in Path("results/scores.csv").read_text() for step in (3, 6))
    finish_as_if_unbroken(lab, slurm, ranks=4)


def test_a_time_limit_a_signal_and_preemptions_requeue_one_job_and_lose_no_step(lab, cluster):
    slurm = cluster()
    slow_run(lab, partition="scavenge", runtime=3, stop_margin="140s", constraint="a100")
    wait_until(lambda: beats(lab), slurm.start("train", "--retries", "0"))
    slurm.run("scontrol", "update", f"job={slurm.jobs()[0]['JobId']}", "TimeLimit=30")  # for the launches to come
    next_launch(lab, slurm, 2)  # after the deadline
    slurm.run("scancel", "--signal=USR1", slurm.jobs()[0]["JobId"])
    for count, grace in ((3, 0), (4, 60)):
        next_launch(lab, slurm, count)
        slurm.run("scontrol", "update", "partition=scavenge", f"GraceTime={grace}")
        slurm.run("sbatch", "-p", "main", "-w", "n1", "--exclusive", "-o", "/dev/null", "--wrap", "true")
        wait_until(lambda count=count: launches(lab)[count - 1]["ending"] == "stopped", seconds=60)
    finish_as_if_unbroken(lab, slurm)
    assert_no_step_lost(lab)
    assert [int(job["Restarts"]) >= 4 for job in slurm.jobs()] == [True]


def test_a_node_crash_and_a_killed_rank_cost_only_the_steps_since_the_last_checkpoint(lab, cluster):
    slurm = cluster()
    slow_run(lab, {"every_steps": 5})

    def saved_and_beyond(count):
        second_rank = next_launch(lab, slurm, count)[1]
        wait_until(lambda: lab.folder().newest_step() == 5 * count)
        return second_rank

    slurm.start("train", "--retries", "0")
    slurm.crash(saved_and_beyond(1)["host"])
    victim = saved_and_beyond(2)
    job_id = slurm.jobs()[0]["JobId"]
    assert re.search(rf"tiny +training +12 of 50 .* RUNNING {job_id} +1\n", slurm.cli("status").stdout)
    lab.add_run("greedy", seed=99, resources={"nodes": 2, "gpus_per_node": 9})
    checked = slurm.cli("check")
    assert checked.stdout.count("accepts its requests") == 1 and len(slurm.jobs()) == 1
    assert re.search(r"runs.greedy: Slurm refuses .*--gres=gpu:9.*not available", checked.stderr)
    del lab.config["runs"]["greedy"]
    kill = ["srun", "-w", victim["host"], "--mem=10", "sh", "-c", f"kill -KILL {victim['pid']}"]
    slurm.run(*kill)
    finish_as_if_unbroken(lab, slurm)
    assert [launch["from_step"] for launch in launches(lab)] == [0, 5, 10]
    assert len(slurm.jobs()) == 1
    assert f"Dead: rank 1 on {victim['host']}" in lab.folder().log.read_text()


def test_where_requeueing_is_forbidden_new_jobs_go_on(lab, cluster):
    slurm = cluster("--set", "ProctrackType=proctrack/pgid")  # as with cgroups, only a node's task gets signals
    slow_run(lab, requeue=False, partition="scavenge", constraint="a100")
    slurm.start("train", "--retries", "0")
    for count, name in ((1, "TERM"), (2, "USR1")):
        next_launch(lab, slurm, count)
        slurm.run("scancel", f"--signal={name}", slurm.jobs()[-1]["JobId"])
    next_launch(lab, slurm, 3)
    slurm.run("sbatch", "-p", "main", "-w", "n1", "--exclusive", "-o", "/dev/null", "--wrap", "true")
    wait_until(lambda: len(slurm.jobs()) == 4, slurm.controllers[-1])
    finish_as_if_unbroken(lab, slurm)
    assert_no_step_lost(lab)
    assert [job["JobState"] for job in slurm.jobs()] == ["COMPLETED", "COMPLETED", "PREEMPTED", "COMPLETED"]


def test_a_cancelled_job_stays_cancelled_and_a_killed_controller_is_replaced_without_a_second_job(lab, cluster):
    slurm = cluster()
    slow_run(lab)
    controller = slurm.start("train", "--retries", "1")
    slurm.training(3)
    slurm.run("scancel", slurm.jobs()[0]["JobId"])
    assert controller.wait(200) != 0
    assert "was cancelled" in slurm.log
    cancelled, retry = slurm.jobs()
    assert (cancelled["JobState"], cancelled["Restarts"], retry["NumNodes"]) == ("CANCELLED", "0", "1")
    assert [launch["ending"] for launch in launches(lab)] == ["stopped"]

    controller = slurm.start("train")
    next_launch(lab, slurm, 2)
    os.kill(controller.pid, signal.SIGKILL)
    slurm.start("train")
    wait_until(lambda: "is already training tiny" in slurm.log, slurm.controllers[-1])
    finish_as_if_unbroken(lab, slurm)
    assert_no_step_lost(lab)
    assert len(slurm.jobs()) == 3


def test_a_job_without_progress_is_not_requeued_for_ever(lab, cluster):
    slurm = cluster()
    lab.add_run(resources=TWO_NODES | {"nodes": 1, "runtime": 5, "stop_margin": 5}).make("shards")
    assert slurm.start("train", "--retries", "0").wait(400) != 0
    assert "stopped 3 times in a row" in slurm.log
    assert [job["Restarts"] for job in slurm.jobs()] == ["2"]


def test_pilots_that_share_their_nodes_report_and_leave_the_run_untouched(lab, cluster):
    slurm = cluster()
    resources = TWO_NODES | {"constraint": "a100"}
    lab.add_run(steps=4000, pilot_steps=16, resources=resources).add_run("other", seed=2, resources=resources).make(
        "shards"
    )
    assert slurm.start("pilot:tiny", "train:other").wait(400) == 0
    assert slurm.jobs("pilot_run")[0]["NodeList"] == slurm.jobs()[0]["NodeList"]
    figures = read_record(Path("results/pilots/tiny.json"))
    assert (figures["ranks"], figures["resumed_from_step"], set(figures["tflops_by_node"])) == (2, 8, {"n1", "n2"})
    assert figures["projected_hours"] == pytest.approx(4000 * figures["seconds_per_step"] / 3600)
    assert re.search(r"all-reduce +\d.* GB/s.*\n +slowest node +n[12]", slurm.log)
    assert not Path(lab.resolve().folder).exists()
    assert not beats(lab)
