"""From a config to the files of its models."""

from jaxrl.config import Config, LoraConfig, ModelReward
from jaxrl.engine import Setup
from jaxrl.hub import find_adapter, find_model


def find_models(config: Config) -> Setup:
    """Its config is resolved: revisions are commits, and an adapter's own rank, alpha and targets are filled in."""
    policy = find_model("model.path", config.model.path, config.model.revision)
    model = config.model.model_copy(update={"revision": policy.revision})
    adapter = find_adapter("model.adapter", model.adapter) if model.adapter else None
    if adapter:
        lora = LoraConfig(rank=adapter.rank, alpha=adapter.alpha, targets=list(adapter.targets))
        model = model.model_copy(update={"lora": lora})

    rewards, reward_models = list(config.rewards), {}
    for index, reward in enumerate(rewards):
        if isinstance(reward, ModelReward):
            found = find_model(f"rewards.{index}.model", reward.model, reward.revision)
            reward_models[f"rewards.{index}"] = found
            rewards[index] = reward.model_copy(update={"revision": found.revision})

    resolved = config.model_copy(update={"model": model, "rewards": rewards})
    return Setup(resolved, policy, adapter, reward_models)


def check_weights(setup: Setup) -> None:
    """Fetches the weights, and refuses files whose tensors do not fit their config, from their headers."""
    for model, head in [(setup.policy, "tokens"), *((model, "score") for model in setup.reward_models.values())]:
        model.architecture.require_fit(model, model.weights, (head,))
