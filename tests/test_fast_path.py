"""The default path on a GPU against the plain one, and as much of it as a CPU can run."""

import pytest
import torch
from support import RECIPES, changed, metrics, on_ranks, train
from test_head import compare_with_plain
from test_training import NO_DROPOUT, gradient, gradients

from textkiln.cluster.world import World
from textkiln.models.head import Head


@pytest.mark.slow
def test_compiled_layers_and_head_give_the_plain_gradient(lab):
    run = lab.add_run(model=NO_DROPOUT, performance={"micro_batch_size": 100}).resolve()
    (compiled,) = on_ranks(1, gradients, [changed(run, performance={"compile": True})])
    torch.testing.assert_close(compiled, gradient(run, World()), atol=2e-6, rtol=1e-3)


@pytest.mark.gpu
def test_the_compiled_head_equals_a_linear_layer_and_cross_entropy_on_a_gpu():
    (head := Head(0.1)).compile()
    compare_with_plain(head, device="cuda")


@pytest.mark.gpu
@pytest.mark.parametrize("recipe", RECIPES)
def test_the_fast_path_follows_the_plain_one_through_a_stop(lab, recipe):
    plain = lab.add_run(recipe=recipe, model=NO_DROPOUT, steps=40, log_every_steps=10).resolve()
    fast = changed(lab.resolve(folder="fast"), performance={"precision": "auto", "device": "auto"})
    train(plain)
    for until in (15, 40):
        on_ranks(min(2, torch.cuda.device_count()), train, fast, until, device="cuda")
    validation = [
        {line["step"]: line["valid_loss"] for line in metrics(run) if "valid" in line} for run in (plain, fast)
    ]
    assert validation[1] == pytest.approx(validation[0], abs=0.05)
