"""The client of a reward server, in LLaMA-Factory's protocol: whole texts go out, and a score for each comes back."""

import logging
import os
import time
from collections.abc import Sequence
from functools import partial
from http import HTTPStatus
from typing import Any

import httpx2

from jaxrl.config.fields import require_whole_urls
from jaxrl.config.rewards import UrlReward
from jaxrl.data.chat.tokenizer import Tokenizer
from jaxrl.errors import InputError, log, redact_url
from jaxrl.rewards.base import Completion, Feedback, RewardError, rows_of
from jaxrl.rewards.deadline import Overdue, call_within

TEXTS_PER_REQUEST = 32  # LLaMA-Factory's server runs each request as one batch
FIRST_PAUSE, LONGEST_PAUSE = 1.0, 60.0  # seconds
TRANSIENT = (HTTPStatus.REQUEST_TIMEOUT, HTTPStatus.TOO_MANY_REQUESTS)  # beside every 5xx
DENIED = (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN)


class RewardServer:
    def __init__(self, key: str, settings: UrlReward, tokenizer: Tokenizer) -> None:
        self._key, self._settings, self._tokenizer, self._headers = key, settings, tokenizer, {}
        require_whole_urls(f"{key}.url", settings.url)
        logging.getLogger("httpx2").addFilter(_redact_record)
        if settings.token_env:
            token = os.environ.get(settings.token_env, "").strip()
            if not (token and token.isascii() and token.isprintable()):
                raise InputError(f"{key}.token_env: the variable that it names is unset, or is not one line of ASCII.")
            self._headers["Authorization"] = f"Bearer {token}"

    def __call__(self, completions: Sequence[Completion], feedback: Feedback) -> list[Any]:
        """Scores the completions in one request, so there must be at most TEXTS_PER_REQUEST."""
        # Nothing that the server says is quoted in a message, since it may echo the token.
        with httpx2.Client(headers=self._headers, timeout=self._settings.timeout) as client:
            return self._scores(client, completions)

    def _scores(self, client: httpx2.Client, completions: Sequence[Completion]) -> list[Any]:
        settings, name = self._settings, f"The reward {self._key} ({redact_url(self._settings.url)})"
        sequences = ([*completion.example.ids, *completion.ids] for completion in completions)
        texts = [self._tokenizer.decode(ids, settings.special_tokens) for ids in sequences]
        for attempt in range(settings.retries + 1):
            try:
                return self._request(client, texts)
            except ConnectionError as error:
                problem, pause = f"{error} in {attempt + 1} tries", min(FIRST_PAUSE * 2**attempt, LONGEST_PAUSE)
                if attempt < settings.retries:
                    log.warning(f"{name} {error}. Trying again in {pause:g} s.")
                    time.sleep(pause)
            except ValueError as error:
                problem = str(error)
                break
        raise RewardError(f"{name} {problem}, for {rows_of(completions)}.")

    def _request(self, client: httpx2.Client, texts: list[str]) -> list[Any]:
        """Raises ConnectionError for a failure that may pass, and ValueError for one that will not."""
        post = partial(client.post, self._settings.url, json={"model": "model", "messages": texts})
        try:
            # The client's own limit is on each read, which a trickle never reaches.
            response = call_within(self._settings.timeout, post)
        except (Overdue, httpx2.TimeoutException):
            raise ConnectionError(f"did not answer within its timeout of {self._settings.timeout:g} s") from None
        except httpx2.HTTPError as error:
            raise ConnectionError(f"could not be reached ({type(error).__name__})") from None
        status = response.status_code
        if not response.is_success:
            hint = " (token_env must name a variable with its key)" if status in DENIED else ""
            failure = ConnectionError if response.is_server_error or status in TRANSIENT else ValueError
            raise failure(f"answered with status {status}{hint}")
        try:
            scores = response.json()["scores"]
        except (ValueError, KeyError, TypeError):
            scores = None
        if not isinstance(scores, list) or not all(isinstance(score, int | float | None) for score in scores):
            raise ValueError('did not answer with {"scores": [numbers]}')
        if len(scores) != len(texts):
            raise ValueError(f"returned {len(scores)} scores for {len(texts)} texts")
        return [float("nan") if score is None else score for score in scores]  # servers write NaN as null


def _redact_record(record: logging.LogRecord) -> bool:
    """The client logs each request's URL, which a script that turns `logging` on would print."""
    if isinstance(record.args, tuple):
        record.args = tuple(redact_url(str(x)) if isinstance(x, httpx2.URL) else x for x in record.args)
    return True
