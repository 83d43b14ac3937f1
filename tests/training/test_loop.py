"""The schedule of gradient descent, on an engine whose losses follow a script."""

from types import SimpleNamespace

import numpy as np
import pytest

from onnx_ski import TrainingError
from onnx_ski.training import loop
from onnx_ski.training.loop import Trainer, shuffled


class Scripted:
    """Its loss is a function of the epochs that it has had."""

    def __init__(self, script):
        self.script, self.epochs, self.rates, self.batches = script, -1, [], set()

    def step(self, rows, noise, rate):
        self.batches.add(len(rows))
        self.rates[self.epochs :] = [rate]

    def evaluate(self, rows):
        self.epochs += 1
        return np.array([self.script(self.epochs)]), np.zeros((1, 1))

    def weights(self):
        return {"epoch": self.epochs}

    def restore(self, weights):
        pass


@pytest.fixture
def search(monkeypatch):
    def run(script, rows=1000, trains_host=False, is_heavy=False):
        monkeypatch.setattr(loop, "start_engine", lambda *_: Scripted(script))
        trainer = Trainer(SimpleNamespace(is_heavy=is_heavy), {}, rows, trains_host)
        return trainer, trainer.search("Training", shuffled(np.arange(rows)), np.arange(1))

    return run


def falls_until(last):
    return lambda epoch: 0.99 ** min(epoch, last)


def stalls(first, last):
    """Falls, but for a plateau between two epochs, and stops a little after it."""
    return lambda epoch: 0.99 ** (min(epoch, first) + np.clip(epoch - last, 0, 3))


def test_training_gives_its_best_epoch_and_soon_stops(search):
    _, run = search(lambda epoch: 1 + abs(epoch - 5))
    assert (run.weights, len(run.rates)) == ({"epoch": 5}, 5)
    assert len(run.engine.rates) < 20


def test_a_short_stall_is_waited_out_at_a_falling_rate(search):
    _, run = search(stalls(2, 9))
    assert len(run.rates) == 12
    assert run.rates[-1] == run.rates[0] / 4


def test_few_rows_get_more_epochs_to_stall_in(search):
    assert len(search(stalls(2, 40), rows=100)[1].rates) == 43
    assert len(search(stalls(2, 40))[1].rates) == 2


def test_a_host_may_stall_for_as_long_as_it_has_improved_and_has_more_epochs(search):
    assert len(search(stalls(110, 200), trains_host=True)[1].rates) == 203
    assert len(search(stalls(30, 50))[1].rates) == 30


@pytest.mark.parametrize(("trains_host", "most"), [(False, 100), (True, 300)])
def test_a_loss_that_goes_on_falling_does_not_train_for_ever(search, trains_host, most):
    assert len(search(falls_until(400), trains_host=trains_host)[1].rates) == most


@pytest.mark.parametrize("script", [lambda n: 1 - n * 1e-5, lambda n: 1e-7 / (1 + n)])
def test_a_loss_that_only_creeps_down_is_no_progress(search, script):
    assert len(search(script)[1].engine.rates) < 20


def test_a_backbone_takes_few_small_steps_on_small_batches(search):
    _, run = search(falls_until(400), rows=20_000, trains_host=True, is_heavy=True)
    assert (len(run.rates), run.rates[0] < 1e-4, run.engine.batches) == (20, True, {32})
    _, run = search(falls_until(1), rows=64, is_heavy=True)
    assert (len(run.engine.rates), run.rates[0]) == (4, 1e-3)


@pytest.mark.parametrize(("rows", "batch"), [(10, 10), (1000, 32), (20_000, 100), (200_000, 256)])
def test_a_batch_grows_with_the_rows_within_limits(search, rows, batch):
    assert search(falls_until(1), rows)[1].engine.batches == {batch}


def test_a_loss_that_jumps_may_come_back_but_one_that_explodes_is_an_error(search):
    assert search(lambda epoch: [1, 50, 0.5][min(epoch, 2)])[1].loss == 0.5
    with pytest.raises(TrainingError, match="diverged in epoch 1"):
        search(lambda epoch: 1e9**epoch)


@pytest.mark.parametrize(
    ("rows", "loss", "is_kept"), [(1000, 0.5, True), (1000, 2, False), (50_000, 0.5, False)]
)
def test_a_second_run_on_all_rows_is_kept_unless_it_is_dear_or_worse(
    search, monkeypatch, rows, loss, is_kept
):
    trainer, found = search(falls_until(1), rows)
    monkeypatch.setattr(loop, "start_engine", lambda *_: Scripted(lambda _: loss))
    finished = trainer.finish(found, shuffled(np.arange(rows)), np.arange(1))
    assert (finished is not found) == is_kept
    if is_kept:
        assert finished.rates[-1] < finished.rates[-2] < found.rates[-1]
