"""The roles that models play in a job."""

from typing import Literal, NamedTuple

POLICY = "policy"  # the model that is trained, also when that is a reward model
REFERENCE = "reference"  # model.reference, or else the policy as the run found it
CRITIC = "critic"
TEACHER = "teacher"


class RoleConfig(NamedTuple):
    """A model that an algorithm needs."""

    head: Literal["tokens", "score", "value"] = "tokens"  # a value head has a bias, and a score head has none
    is_trained: bool = False
    source: str | None = None  # the algorithm's setting that names its model, if it does not start as the policy
    shares_policy: bool = False  # whether it is only a further head on the policy
    quantization: str | None = None  # of a frozen one with a source. The others follow model.quantization
