"""The checks of a run with tools or an environment. Each fault must last `steps`, and a `consequence` follows it."""

from jaxrl.config import RolloutConfig
from jaxrl.formats.files import Record
from jaxrl.run.health.diagnosis import Diagnosis
from jaxrl.run.health.history import History

END_REASON = "end_reason/"  # before a reason, the share of a step's episodes that ended so
MOST_ERRORS = 0.9  # of the calls
LIMITS = {  # with what to try beside raising it
    "max_turns": "see in the report whether the model repeats itself",
    "max_new_tokens": "shorten what the tools and the environment return, which counts too",
    "max_turn_tokens": "add the model's stop token to rollout.stop_ids",
}


def failing_calls(rollout: RolloutConfig, history: History, steps: int, consequence: str) -> Diagnosis | None:
    if not history.shows(steps, lambda row: row["tool_errors"] >= MOST_ERRORS * row["tool_calls"] > 0):
        return None
    return Diagnosis(
        "failing calls",
        f"Nearly every tool call fails.{consequence} Read the errors in the report. If the tool raises or times out, "
        "mend it or raise rollout.tool_timeout. If the calls are malformed, check rollout.tool_call_parser and the "
        "tool's docstring, or teach the format with SFT first.",
    )


def at_a_limit(rollout: RolloutConfig, history: History, steps: int, consequence: str) -> Diagnosis | None:
    if not history.shows(steps, lambda row: _share_at_limits(row) > 0.5):
        return None
    shares = {name: sum(history.values(steps, END_REASON + name)) for name in LIMITS}
    name = max(shares, key=shares.__getitem__)
    if (limit := getattr(rollout, name)) == 1 and name != "max_turns":  # one token is the whole answer
        return None
    symptom = f"Most episodes end at a limit, chiefly rollout.{name} ({limit})."
    if name == "max_turns" and rollout.has_observations:  # a game may be meant to last that long
        advice = "If the environment should end them, raise that limit, and check that its `step` returns done."
        return None if consequence else Diagnosis("horizon", f"{symptom} {advice}", is_fault=False)
    return Diagnosis("limit", f"{symptom}{consequence} Raise it, or {LIMITS[name]}.")


def no_calls(rollout: RolloutConfig, history: History, steps: int, consequence: str) -> Diagnosis | None:
    has_tools = rollout.tools or not rollout.has_observations

    def has_none(row: Record) -> bool:  # the calls of a turn that reaches a limit are not run, and so not counted
        return row["tool_calls"] == 0 and (rollout.has_observations or _share_at_limits(row) <= 0.5)

    if not (has_tools and history.shows(steps, has_none)):
        return None
    if history.start("tool_calls"):
        advice = "Check that the rewards favour the episodes that use them, penalties on length included."
        return Diagnosis("no calls", f"The model has stopped calling its tools.{consequence} {advice}")
    return Diagnosis(
        "no calls",
        f"The model never calls a tool.{consequence} Run `jaxrl check` to see that the prompt shows the tools. If "
        "the report has calls that were read as text, set rollout.tool_call_parser. Otherwise ask for a call in the "
        "prompt, or teach some with SFT first.",
    )


def last_turns_cut(rollout: RolloutConfig, history: History, steps: int, consequence: str) -> Diagnosis | None:
    """A gym environment answers a turn that was cut too, so its episode may end for another reason."""
    name = "max_turn_tokens" if rollout.max_turn_tokens else "max_new_tokens"

    def is_cut(row: Record) -> bool:
        return row["eos_rate"] == 0 and _share_at_limits(row) - row.get(END_REASON + "max_turns", 0) <= 0.5

    if (limit := getattr(rollout, name)) == 1 or not history.shows(steps, is_cut):
        return None
    return Diagnosis(
        "cut",
        f"No episode's last turn reaches EOS within rollout.{name} ({limit}), so every one is cut.{consequence} "
        f"Raise it, or {LIMITS['max_turn_tokens']}.",
    )


def _share_at_limits(row: Record) -> float:
    return sum(row.get(END_REASON + name, 0) for name in LIMITS)
