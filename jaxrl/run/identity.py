"""Whether a job is the one that a run folder already holds."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from fnmatch import fnmatch
from typing import Any

from pydantic import TypeAdapter

from jaxrl.config import Config
from jaxrl.config.data import is_template_file
from jaxrl.config.rewards import ModelReward
from jaxrl.data.sources.digests import row_digest

# A resumed run may change where it runs, how it splits its work, how long it goes on, and what it keeps and reports.
PLACEMENT = ("backend", "device", "mesh.*", "cluster.*", "train.offload")
SPLITTING = ("model.fused_attention", "rollout.batch_size", "train.micro_batch_*", "train.remat", "rewards.*.overlap")
DURATION = ("train.steps", "train.epochs")
RECORDS = ("output_dir", "overwrite", "report_to", "train.save_every", "train.eval_every", "train.keep_checkpoints")
REFERENCE = ("algorithm.reference",)  # it can be off only with a beta of 0, where it serves the metrics alone
EVALUATION = ("eval.*",)  # evaluations with other settings are not compared
PRECAUTIONS = ("train.rehearse", "data.on_bad_row", "data.accept_changes")
WAITING = ("rollout.tool_timeout", "rollout.environment_timeout", "rollout.tool_concurrency")
SERVERS = ("rewards.*.url", "rewards.*.token_env", "rewards.*.timeout", "rewards.*.retries", "rewards.*.concurrency")
# A rubric and a judge's model are compared by their fingerprints. `args` may have to change to mend a failure.
JUDGES = ("rewards.*.judge.prompt", "rewards.*.judge.args")
SAMPLER = ("rollout.server", "rollout.max_staleness", "rollout.server_timeout", "rollout.weights_dir")
REMOTE = SERVERS + JUDGES + SAMPLER
# Files may move, as they do between machines. Their fingerprints are compared instead.
MODEL_PATHS = ("model.path", "model.reference*", "*.adapter", "*.revision", "rewards.*.model", "rewards.*.base")
DATA_PATHS = ("data.train.*", "data.eval", "data.eval.*", "data.dataset_info", "data.image_dir")
PATHS = MODEL_PATHS + DATA_PATHS
MAY_CHANGE = (
    PLACEMENT + SPLITTING + DURATION + RECORDS + EVALUATION + REFERENCE + PRECAUTIONS + WAITING + REMOTE + PATHS
)
# The user names the keys inside these, so each is one setting, which no pattern above reaches into.
KEYWORDS = (".args", ".chat_template_kwargs")
# A user's function is compared by its name. Its file may move, and its code may be mended, with a warning.
EPISODE_CODE = ("rollout.tools.*", "rollout.environment", "rollout.environment.*")
FUNCTIONS = ("*.function", "algorithm.advantages", "algorithm.policy_loss", *EPISODE_CODE)


@dataclass(frozen=True)
class Identity:
    """What tells one job from another, as run.json and each checkpoint record it."""

    config: Config  # with each hub revision resolved to its commit
    fingerprints: dict[str, str]  # by config key
    base_config: dict[str, Any]  # the policy's config.json
    shapes: dict[str, str]  # of the trained tensors, by `<role>/<Hugging Face name>`, such as "16x576"
    is_untied: bool = False  # whether the policy uses a head of its own, though its config says that it is tied
    changed_rewards: dict[str, str] = field(default_factory=dict)  # a digest of the last edit that changed its scores
    as_first_release: bool = True  # whether its models are opened as by that release, whose records lack this

    @classmethod
    def from_record(cls, record: dict[str, Any]) -> "Identity":
        return TypeAdapter(cls).validate_python(record)

    def record(self) -> dict[str, Any]:
        return vars(self) | {"config": self.config.model_dump(mode="json")}

    @property
    def merged_adapter(self) -> str | None:
        """The adapter that was merged into the policy's base at the start, so that it has no fingerprint of its own."""
        return None if "model.adapter" in self.fingerprints else self.config.model.adapter

    @property
    def eval_settings(self) -> str | None:
        """What a resume may change about held-out figures: the `eval` settings, a reward's code and a judge's args."""
        judges = {key: args for key, args in flat_settings(self.config).items() if key.endswith(".judge.args")}
        changed = self.config.eval.changed_settings | self.changed_rewards
        changed |= {key: row_digest(args) for key, args in judges.items() if args}
        return " ".join(f"{key}={value}" for key, value in changed.items()) or None

    def pin_revisions(self, config: Config) -> Config:
        """Gives `config` the commits that this job started from, wherever it names the same model and no revision."""
        commits = {reward.model: reward.revision for reward in self.config.rewards if isinstance(reward, ModelReward)}
        model, rewards = config.model, list(config.rewards)
        if model.path == self.config.model.path and not model.revision:
            model = model.model_copy(update={"revision": self.config.model.revision})
        if model.reference == self.config.model.reference and not model.reference_revision:
            model = model.model_copy(update={"reference_revision": self.config.model.reference_revision})
        for index, reward in enumerate(rewards):
            if isinstance(reward, ModelReward) and not reward.revision:
                rewards[index] = reward.model_copy(update={"revision": commits.get(reward.model)})
        started = ((key, getattr(self.config.algorithm, key, None)) for key in config.algorithm.model_settings)
        pinned = {key: name for key, name in started if name and name.startswith(f"{getattr(config.algorithm, key)}@")}
        algorithm = config.algorithm.model_copy(update=pinned)
        return config.model_copy(update={"algorithm": algorithm, "model": model, "rewards": rewards})

    def changed_settings(self, config: Config) -> list[str]:
        """A line for each setting that differs in `config`, and that a resumed run may not change."""
        old, new = flat_settings(self.config), flat_settings(config)
        if self.config.algorithm.name != config.algorithm.name:
            return [f"algorithm.name was {self.config.algorithm.name}, and is now {config.algorithm.name}"]
        free = [*MAY_CHANGE, *(f"algorithm.{name}" for name in config.algorithm.model_settings)]
        # Before the model is opened, `auto` is not yet what it was resolved to.
        free += [key for key in ("model.vision_tower", "model.projector") if new[key] == "auto"]
        if all(is_template_file(x.data.chat_template) for x in (self.config, config)):
            free.append("data.chat_template")  # the file may move, and is compared by its content
        if self.config.model.adapter and not self.merged_adapter and config.model.lora:
            free.append("model.lora.*")  # an adapter brings its own, and is compared by its content
        return [
            f"{key} was {old.get(key, 'unset')}, and is now {new.get(key, 'unset')}"
            for key in old | new
            if old.get(key) != new.get(key) and not is_among(key, free)
        ]


def is_among(key: str, patterns: Iterable[str]) -> bool:
    return any(fnmatch(key, pattern) for pattern in patterns)


def flat_settings(config: Config) -> dict[str, Any]:
    """Every setting by its dotted key, such as `rewards.0.weight`."""
    return dict(flatten(config.model_dump(mode="json")))


def flatten(value: Any, key: str = "") -> Iterator[tuple[str, Any]]:
    if key.endswith(KEYWORDS):
        yield key, value
    elif isinstance(value, dict) or (key in ("rewards", "data.train", "data.eval", "rollout.tools") and value):
        for name, child in value.items() if isinstance(value, dict) else enumerate(value):
            yield from flatten(child, f"{key}.{name}".lstrip("."))
    elif is_among(key, FUNCTIONS) and value:
        yield key, value.rpartition(":")[2]
    else:
        yield key, value
