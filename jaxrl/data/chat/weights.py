"""The keys and columns by which a file says what to train on. Each is honoured, or else its row is refused."""

from collections.abc import Mapping
from typing import Any

from jaxrl.data.sources.row import Row
from jaxrl.errors import InputError

# In a message, as OpenAI, ms-swift, LLaMA-Factory, Axolotl, slime and torchtune have them. `masked` is the reverse.
WEIGHT_KEYS = (
    *("weight", "loss", "loss_scale", "loss_weight", "train", "training", "train_detail"),
    *("loss_mask", "step_loss_mask", "masked", "mask"),
)
WEIGHT_COLUMNS = ("weight", "sample_weight", "loss_weight", "loss_scale")
MASK_COLUMNS = ("loss_mask", "completion_mask", "assistant_masks", "train_detail")
VERDICT_COLUMNS = ("label", "kto_tag")


def is_trained(turn: Mapping[str, Any], default: bool = True) -> bool:
    """Whether a turn is learnt. A turn is learnt whole or not at all, and only if it is the assistant's."""
    verdicts = {key: turn[key] for key in WEIGHT_KEYS if key in turn}
    if "mask" in verdicts:
        raise InputError(
            "a message has `mask`, which some tools set on what is trained and some on the rest. Use `weight`"
        )
    for key, value in verdicts.items():
        if value not in (0, 1):
            raise InputError(f"a message has a `{key}` that is neither 0 nor 1, and turns are not weighted or split")
    wishes = {bool(value) != (key == "masked") for key, value in verdicts.items()}
    if len(wishes) > 1:
        raise InputError(f"{' and '.join(f'`{key}`' for key in verdicts)} disagree in a message")
    if wishes == {True} and turn["role"] != "assistant":
        raise InputError(f"`{min(verdicts)}` asks to train on a `{turn['role']}` turn, and only the assistant's are")
    return next(iter(wishes), default) and turn["role"] == "assistant"


def is_yes(cell: object) -> bool:
    """Whether a cell is true or 1. A table holds those as text."""
    return isinstance(cell, str | int | float) and str(cell).lower() in ("true", "1", "1.0")


def is_no(cell: object) -> bool:
    return isinstance(cell, str | int | float) and str(cell).lower() in ("false", "0", "0.0")


def require_good(row: Row) -> None:
    """Refuses a row whose completion is marked as bad."""
    cells = _by_lower_name(row.content) | _by_lower_name(row.fields)
    # A `label` of 0 is as often a class, as in a set of reviews.
    if isinstance(label := cells.get("label"), str | bool) and str(label).lower() == "false":
        raise InputError("it has no completion to learn: its `label` marks this one as bad")
    if not is_yes(cells.get("kto_tag", True)):
        raise InputError("it has no completion to learn: its `kto_tag` marks this one as bad, since it is not true")


def is_desirable(row: Row) -> bool:
    """The label of a row's one completion."""
    cells = _by_lower_name(row.fields)
    labels = {column: cells[column] for column in VERDICT_COLUMNS if column in cells}
    if not labels:
        raise InputError("it has no `label` or `kto_tag` that says whether its completion is desirable, and is no pair")
    for column, cell in labels.items():
        if not (is_yes(cell) or is_no(cell)):
            raise InputError(f"its `{column}` is {cell!r:.40}, and should be true, false, 1 or 0")
    if len(verdicts := set(map(is_yes, labels.values()))) > 1:
        raise InputError("its `label` and its `kto_tag` disagree")
    return verdicts.pop()


def require_unweighted(row: Row) -> None:
    """Refuses a row that counts more or less than others, in whole or in part."""
    cells, way_on = _by_lower_name(row.fields), "If it means something else, declare the set's `columns` without it"
    for column in WEIGHT_COLUMNS:
        if _number(cells.get(column)) not in (None, 1):
            raise InputError(f"its `{column}` is {cells[column]}, and rows are not weighted. {way_on}")
    if mask := next(filter(cells.get, MASK_COLUMNS), None):
        raise InputError(f"it has `{mask}`, and the loss mask comes from its messages. Give those `weight`: 0 or 1")


def _by_lower_name(cells: Mapping[str, Any]) -> dict[str, Any]:
    """The cells that are not empty. pandas writes NaN for those."""
    return {str(column).strip().lower(): cell for column, cell in cells.items() if cell is not None and cell == cell}


def _number(cell: Any) -> float | None:
    try:
        return float(cell) if float(cell) == float(cell) else None  # a table may hold NaN as text
    except (TypeError, ValueError, OverflowError):
        return None
