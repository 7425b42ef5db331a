"""The `eval` section."""

from typing import Annotated, Any

from pydantic import AfterValidator, NonNegativeFloat, PositiveInt

from jaxrl.config.fields import Section, Text


class EvalConfig(Section):
    temperature: NonNegativeFloat | None = None
    """The temperature at which held-out prompts are sampled. 0 always takes the likeliest token, and `null` uses
    `rollout.temperature`."""
    max_new_tokens: PositiveInt | None = None
    """The most tokens in a held-out completion. `null` uses `rollout.max_new_tokens`."""
    samples: PositiveInt = 1
    """The number of completions of each held-out prompt. Above 1, it adds [`eval/pass@k`](evaluation.md#passk)."""
    pass_reward: Text | None = None
    """The name of the reward that decides whether a completion passes, as in `rewards/<name>`. It is taken without its
    weight. With `null`, the weighted sum of all rewards decides."""
    pass_threshold: float = 1.0
    """The lowest reward with which a completion passes."""
    metric: Annotated[Text, AfterValidator(lambda name: name.removeprefix("eval/"))] = "reward"
    """The [held-out metric](evaluation.md#the-best-model) that `best/`, the best checkpoint and `eval.patience` follow,
    such as `reward`, `rewards/<name>`, `pass@4` or `accuracy`. In place of `reward`, the algorithms that sample nothing
    follow `loss`, and distillation without rewards follows `teacher_kl`."""
    patience: PositiveInt | None = None
    """The number of evaluations in a row without a gain in `eval.metric` after which the run
    [ends early](evaluation.md#early-stopping). With `null` it takes all its steps."""

    @property
    def changed_settings(self) -> dict[str, Any]:
        """The settings that change an evaluation's figures, where they are not at their defaults."""
        return self.model_dump(exclude={"metric", "patience"}, exclude_defaults=True)

    @property
    def pass_sizes(self) -> list[int]:
        """Each k of pass@k: the powers of two below `samples`, and that. A job that asks for no pass has none."""
        if self.changed_settings.keys().isdisjoint({"samples", "pass_reward", "pass_threshold"}):
            return []
        return [*(2**power for power in range((self.samples - 1).bit_length())), self.samples]
