"""The terms that losses are made of. Each works in any array namespace."""

from jaxrl.engine.arrays import Array, Namespace
from jaxrl.engine.objective import Segments, Targets

MAX_LOG_RATIO = 20.0  # far outside any clip range, and exp stays finite
PAIR_METRICS = ("accuracy", "chosen_score", "rejected_score")


def bounded_exp(xp: Namespace, x: Array) -> Array:
    return xp.exp(xp.clip(x, max=MAX_LOG_RATIO))


def weighted(targets: Targets, per_token: Array) -> Array:
    """Multiplies by the tokens' importance weights, in a job that has them."""
    return targets["importance"] * per_token if "importance" in targets else per_token


def with_gradient_of(xp: Namespace, value: Array, other: Array) -> Array:
    """Equals `value`, and has the gradient of `other`."""
    return xp.stop_gradient(value) + (other - xp.stop_gradient(other))


def softplus(xp: Namespace, x: Array) -> Array:
    """log(1 + exp(x)), which is -log sigmoid(-x)."""
    return xp.logaddexp(xp.zeros_like(x), x)


def wins(xp: Namespace, margin: Array) -> Array:
    """1 where the margin is above zero, and 1/2 in a tie."""
    return (xp.astype(margin > 0, margin.dtype) + xp.astype(margin >= 0, margin.dtype)) / 2


def pair_metrics(xp: Namespace, segments: Segments, chosen: Array, rejected: Array) -> dict[str, Array]:
    """The `PAIR_METRICS`, from the scores of each pair."""
    terms = wins(xp, chosen - rejected), chosen, rejected
    return dict(zip(PAIR_METRICS, map(segments.pair_mean, terms), strict=True))


def clipped_policy_loss(xp: Namespace, log_ratio: Array, advantages: Array, below: Array, above: Array) -> Array:
    ratio = bounded_exp(xp, log_ratio)
    return xp.maximum(-advantages * ratio, -advantages * xp.clip(ratio, 1 - below, 1 + above))


def is_clipped(xp: Namespace, log_ratio: Array, below: Array, above: Array) -> Array:
    change = xp.expm1(log_ratio)
    return xp.astype((change < -below) | (change > above), log_ratio.dtype)


def clipped_value_loss(xp: Namespace, values: Array, old_values: Array, returns: Array, clip: Array) -> Array:
    clipped = xp.clip(values, old_values - clip, old_values + clip)
    return xp.maximum((values - returns) ** 2, (clipped - returns) ** 2) / 2


def sigmoid_preference_loss(xp: Namespace, margin: Array, first_wins: Array, beta: Array) -> Array:
    """Cross-entropy of sigmoid(beta * margin) against `first_wins`, a probability."""
    return first_wins * softplus(xp, -beta * margin) + (1 - first_wins) * softplus(xp, beta * margin)


def ipo_preference_loss(xp: Namespace, margin: Array, first_wins: Array, beta: Array) -> Array:
    target = 1 / (2 * beta)
    return first_wins * (margin - target) ** 2 + (1 - first_wins) * (margin + target) ** 2


def hinge_preference_loss(xp: Namespace, margin: Array, first_wins: Array, beta: Array) -> Array:
    return first_wins * xp.clip(1 - beta * margin, min=0) + (1 - first_wins) * xp.clip(1 + beta * margin, min=0)


PREFERENCE_LOSSES = {"sigmoid": sigmoid_preference_loss, "ipo": ipo_preference_loss, "hinge": hinge_preference_loss}
