"""The client of a reward server, in LLaMA-Factory's protocol: whole texts go out, and a score for each comes back."""

from collections.abc import Sequence
from typing import Any

from jaxrl.config.rewards import UrlReward
from jaxrl.data.chat.tokenizer import Tokenizer
from jaxrl.rewards.base import Completion, Feedback, RewardError, rows_of
from jaxrl.rewards.endpoint import Endpoint, RequestFailed
from jaxrl.rewards.transcripts import decoded_episode, warn_of_unseen_images

TEXTS_PER_REQUEST = 32  # LLaMA-Factory's server runs each request as one batch


class RewardServer:
    def __init__(self, key: str, settings: UrlReward, tokenizer: Tokenizer) -> None:
        self._settings, self._tokenizer, self._endpoint = settings, tokenizer, Endpoint(key, settings, settings.url)

    def __call__(self, completions: Sequence[Completion], feedback: Feedback) -> list[Any]:
        """Scores the completions in one request, so there must be at most TEXTS_PER_REQUEST."""
        warn_of_unseen_images("server", completions)
        try:
            return self._scores(list(map(self._text, completions)))
        except RequestFailed as error:
            raise RewardError(f"{self._endpoint.name} {error}, for {rows_of(completions)}.") from None

    def _text(self, completion: Completion) -> str:
        ids, controls = [*completion.example.ids, *completion.ids], self._settings.special_tokens
        if completion.messages:
            return decoded_episode(self._tokenizer, ids, controls)
        return self._tokenizer.decode(ids, controls)

    def _scores(self, texts: list[str]) -> list[Any]:
        reply = self._endpoint.post({"model": "model", "messages": texts}, self._settings.retries)
        scores = reply.get("scores") if isinstance(reply, dict) else None
        if not isinstance(scores, list) or not all(isinstance(score, int | float | None) for score in scores):
            raise RequestFailed('did not answer with {"scores": [numbers]}')
        if len(scores) != len(texts):
            raise RequestFailed(f"returned {len(scores)} scores for {len(texts)} texts")
        return [float("nan") if score is None else score for score in scores]  # servers write NaN as null
