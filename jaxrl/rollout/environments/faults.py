"""How a failure of a user's tool or environment is told to the user."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from jaxrl.config.user_code.locations import definition_of, describe, place_of
from jaxrl.rewards.deadline import STOPS, Overdue
from jaxrl.rollout.environments.base import EnvironmentFault
from jaxrl.rollout.environments.results import BadResult

# As signal, sqlite3, asyncio, math-verify and threading word it.
NEEDS_MAIN_THREAD = re.compile(r"main thread|same thread|event loop in thread|threaded environment|start new thread")


def failure_of(error: BaseException, function: object, limit: str) -> str:
    """What a function did, and at which line. `limit` is the setting of its time limit, with the value."""
    if isinstance(error, Overdue):
        return f"did not return within {limit}{place_of(error) or definition_of(function)}"
    return f"raised {describe(error, function)}"


def advice_for(error: BaseException) -> str:
    is_of_threads = NEEDS_MAIN_THREAD.search(str(error))
    return " Set rollout.tool_concurrency=1 to run it on the main thread." if is_of_threads else ""


@contextmanager
def as_fault(what: str, function: object, row: object, seconds: float) -> Iterator[None]:
    """Turns a failure of an environment's `function` into an EnvironmentFault."""
    for_row = f", for {row}" if row else ""
    try:
        yield
    except (*STOPS, EnvironmentFault):
        raise
    except BadResult as error:
        raise bad_result(what, function, row, error) from None
    except BaseException as error:
        failure = failure_of(error, function, f"rollout.environment_timeout of {seconds:g} s")
        fault = EnvironmentFault(f"{what} {failure}{for_row}.{advice_for(error)}")
        fault.leaves_threads = isinstance(error, Overdue)
        raise fault from error


def bad_result(what: str, function: object, row: object, error: BadResult) -> EnvironmentFault:
    return EnvironmentFault(f"{what}{definition_of(function)}, for {row}, returned {error}.")
