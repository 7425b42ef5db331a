"""W&B, through a stand-in for its client that fails as wandb 0.32 does."""

import sys
from contextlib import closing
from types import SimpleNamespace

import pytest

import jaxrl
from jaxrl.errors import InputError
from jaxrl.run.folder import RunFolder
from jaxrl.run.monitor import Monitor


class Service:
    """What `import wandb` gives. It keeps each run's steps and exit code, by its id."""

    class Error(Exception):
        pass

    def __init__(self):
        self.steps, self.exit_codes, self.deleted, self.fault = {}, {}, set(), None

    def init(self, id, **_):
        if self.fault or id in self.deleted:
            raise self.fault or self.Error("Run initialization has timed out after 90.0 sec.")
        steps = self.steps.setdefault(id, [])
        return SimpleNamespace(
            id=id,
            offline=False,
            step=max(steps, default=-1) + 1,
            log=lambda row, step, commit: steps.append(step),
            finish=lambda exit_code=0: self.exit_codes.update({id: exit_code}),
        )


@pytest.fixture
def wandb(monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", service := Service())
    return service


@pytest.fixture
def train(configure):
    """Starts the run's monitor anew, for one more step."""
    config = configure("report_to=wandb")
    (folder := RunFolder(config.output_dir)).path.mkdir()

    def train(step):
        with closing(Monitor(config, folder)) as monitor:
            folder.metrics.append([row := {"step": step, "seconds": 1}])
            monitor.track(row)
            monitor.conclude()

    return train


@pytest.mark.parametrize("fault", [Service.Error("no network"), OSError("its process did not start")])
def test_a_service_that_is_down_stops_a_new_run_but_no_resume(wandb, train, capsys, fault):
    wandb.fault = fault
    with pytest.raises(InputError, match="wandb login"):
        train(1)
    for step, wandb.fault in enumerate((None, fault, None), 1):
        train(step)
    assert capsys.readouterr().err.count("the run goes on without wandb") == 1
    assert list(wandb.steps.values()) == [[1, 2, 3]]


def test_a_run_that_was_deleted_goes_on_as_a_new_one_with_all_its_steps(wandb, train, capsys):
    train(1)
    wandb.deleted = set(wandb.steps)
    train(2)
    train(3)
    assert capsys.readouterr().err.count("which may be deleted") == 1
    assert list(wandb.steps.values()) == [[1], [1, 2, 3]] and set(wandb.exit_codes.values()) == {0}


def test_a_run_that_crashes_is_shown_as_failed(wandb, configure, monkeypatch):
    monkeypatch.setattr("jaxrl.trainer.loop.take_step", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        jaxrl.train(configure("report_to=wandb"))
    assert list(wandb.exit_codes.values()) == [1]
