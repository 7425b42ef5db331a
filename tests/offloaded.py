"""Holds a device's real bytes in each phase of a step against the plan's."""

import gc

import pytest

from jaxrl.config.roles import POLICY
from jaxrl.trainer.step import take_step

EVERYTHING = "train.offload=[optimizer, policy, critic, reference, rewards]"
FULL = ["model.lora=null", "train.learning_rate=1e-3", "train.weight_decay=0.1"]
XPO = ["algorithm.name=xpo", *FULL]  # it samples from a reference that has weights of its own


def assert_held_as_planned(job, measure, slack):
    """Takes a step of XPO with everything offloaded. `measure` counts the bytes of all that is alive on the device."""
    engine, footprint, seen = job.engine, job.engine.budget.footprint, []

    def watch(method, roles_of):
        call = getattr(engine, method)

        def watched(*arguments):
            gc.collect()
            roles = list(roles_of(*arguments))
            seen.append((method, *roles))
            assert measure() == pytest.approx(footprint.fetched_for(roles, method == "_step"), abs=slack), seen[-1]
            return call(*arguments)

        setattr(engine, method, watched)

    watch("_start_generator", lambda roles, *_: roles)
    watch("_forward", lambda _, features: features.roles)
    watch("_step", lambda _: [POLICY])
    take_step(job, 1)
    assert seen == [
        *(("_start_generator", role) for role in (POLICY, "reference")),
        *(("_forward", role) for role in ("rewards.0", "reference")),
        ("_step", POLICY),
    ]
    assert measure() == pytest.approx(footprint.fetched_for([POLICY]), abs=slack), "the gradients are gone"
    assert not any(footprint.held_by_role.values()) and min(footprint.on_host.values()) > 20 * slack
