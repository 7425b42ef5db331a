"""The keys and columns by which a file says what to train on. Each is honoured, or else its row is refused."""

from collections.abc import Mapping, Sequence
from typing import Any

from jaxrl.data.sources.row import Row
from jaxrl.errors import InputError

# In a message: OpenAI's, ms-swift's two, LLaMA-Factory's, Axolotl's three and slime's. Then torchtune's, which inverts.
TRAIN_KEYS = ("weight", "loss", "loss_scale", "loss_weight", "train", "training", "train_detail", "step_loss_mask")
WEIGHT_KEYS = (*TRAIN_KEYS, "masked")
WEIGHT_COLUMNS = ("weight", "sample_weight", "loss_weight", "loss_scale")
MASK_COLUMNS = ("loss_mask", "completion_mask", "assistant_masks", "train_detail")
VERDICT_COLUMNS = ("label", "kto_tag")


def is_trained(turn: Mapping[str, Any], default: bool = True) -> bool:
    """Whether a turn is learnt. A turn is learnt whole or not at all, and only if it is the assistant's."""
    verdicts = {key: turn[key] for key in WEIGHT_KEYS if key in turn}
    for key, value in verdicts.items():
        if value not in (0, 1):
            raise InputError(f"a message has a `{key}` that is neither 0 nor 1, and turns are not weighted or split")
    wishes = {bool(value) != (key == "masked") for key, value in verdicts.items()}
    if len(wishes) > 1:
        raise InputError(f"{' and '.join(f'`{key}`' for key in verdicts)} disagree in a message")
    if wishes == {True} and turn["role"] != "assistant":
        raise InputError(f"`{min(verdicts)}` asks to train on a `{turn['role']}` turn, and only the assistant's are")
    return next(iter(wishes), default) and turn["role"] == "assistant"


def require_unweighted(row: Row, verdicts: Sequence[str] = ()) -> None:
    """Refuses a row that counts more or less than others, or whose completion one of the `verdicts` marks as bad."""
    content = row.content | {column: cell for column, cell in row.fields.items() if cell is not None}
    for column in verdicts:
        verdict = content.get(column)
        # A `label` of 0 is as often a class, as in a set of reviews.
        if verdict is False or (column == "kto_tag" and str(verdict).lower() in ("0", "0.0", "false")):
            raise InputError(f"it has no completion to learn: its `{column}` marks this one as bad")
    for column in WEIGHT_COLUMNS:
        if _number(content.get(column)) not in (None, 1):
            raise InputError(f"its `{column}` is {content[column]}, and rows are not weighted. Rename that column")
    if mask := next(filter(content.get, MASK_COLUMNS), None):
        raise InputError(f"it has `{mask}`, and the loss mask comes from its messages. Give those `weight`: 0 or 1")


def _number(cell: Any) -> float | None:
    try:
        return float(cell) if float(cell) == float(cell) else None  # pandas writes NaN for an empty cell
    except (TypeError, ValueError, OverflowError):
        return None
