"""The roles that models play in a job."""

POLICY = "policy"  # the model that is trained, also when that is a reward model
REFERENCE = "reference"  # the policy as the run found it
CRITIC = "critic"
