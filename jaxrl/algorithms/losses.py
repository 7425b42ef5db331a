"""The terms that losses are made of. Each works element by element, in any array namespace."""

from jaxrl.engine import Array, Namespace

MAX_LOG_RATIO = 20.0  # far outside any clip range, and exp stays finite


def clipped_policy_loss(xp: Namespace, log_ratio: Array, advantages: Array, clip: Array) -> Array:
    ratio = xp.exp(xp.clip(log_ratio, max=MAX_LOG_RATIO))
    return xp.maximum(-advantages * ratio, -advantages * xp.clip(ratio, 1 - clip, 1 + clip))


def clipped_value_loss(xp: Namespace, values: Array, old_values: Array, returns: Array, clip: Array) -> Array:
    clipped = xp.clip(values, old_values - clip, old_values + clip)
    return xp.maximum((values - returns) ** 2, (clipped - returns) ** 2) / 2


def sigmoid_preference_loss(xp: Namespace, margin: Array, first_wins: Array, beta: Array) -> Array:
    """Cross-entropy of sigmoid(beta * margin) against `first_wins`, a probability."""
    zero = xp.zeros_like(margin)
    return first_wins * xp.logaddexp(zero, -beta * margin) + (1 - first_wins) * xp.logaddexp(zero, beta * margin)


def ipo_preference_loss(xp: Namespace, margin: Array, first_wins: Array, beta: Array) -> Array:
    target = 1 / (2 * beta)
    return first_wins * (margin - target) ** 2 + (1 - first_wins) * (margin + target) ** 2
