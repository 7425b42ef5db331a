"""A language model as a reward, behind an OpenAI-style chat endpoint."""

import hashlib
from collections.abc import Collection, Sequence
from http import HTTPStatus
from typing import NamedTuple
from urllib.parse import urlsplit

from jaxrl.config.fields import require_whole_urls
from jaxrl.config.rewards import JudgeConfig
from jaxrl.data.chat.messages import Message, assistant, user
from jaxrl.data.chat.tokenizer import Tokenizer
from jaxrl.data.examples import Example
from jaxrl.errors import InputError
from jaxrl.rewards.base import Completion, Failure, Feedback, RewardError, rows_of, without_thought
from jaxrl.rewards.endpoint import DENIED, Endpoint, RequestFailed
from jaxrl.rewards.rubric import Rubric
from jaxrl.rewards.transcripts import plain_transcript, warn_of_unseen_images
from jaxrl.rewards.verdicts import verdict_in

ROUTE = "/chat/completions"
# These may be about one text alone, such as one beyond the judge's context.
REFUSED = (HTTPStatus.BAD_REQUEST, HTTPStatus.REQUEST_ENTITY_TOO_LARGE, HTTPStatus.UNPROCESSABLE_ENTITY)
MOST_FAILURES = 32  # in a row
FIRST_RETRIES = 2  # of the question before step 1, so that a mistyped address comes back soon
LOGGED_CHARACTERS = 1000  # at the end of a reply


class Reply(NamedTuple):
    verdict: float | Failure
    text: str = ""  # its end, for the logs


class Judge:
    def __init__(
        self, key: str, name: str, settings: JudgeConfig, columns: Collection[str], tokenizer: Tokenizer
    ) -> None:
        require_whole_urls(f"{key}.args", settings.args)
        url = urlsplit(settings.url)
        url = url._replace(path=url.path.rstrip("/").removesuffix(ROUTE) + ROUTE)
        self._key, self._name, self._settings, self._tokenizer = key, name, settings, tokenizer
        self._endpoint, self.rubric = Endpoint(key, settings, url.geturl()), Rubric(f"{key}.prompt", settings, columns)
        self._failures = 0  # in a row

    def fingerprints(self) -> dict[str, str]:
        texts = {f"{self._key}.prompt": self.rubric.text, f"{self._key}.model": self._settings.model}
        return {key: hashlib.sha256(text.encode()).hexdigest() for key, text in texts.items()}

    def check(self, examples: Sequence[Example]) -> None:
        """Asks one question, so that a wrong address, model or rubric shows before step 1."""
        if not (example := next(filter(self.rubric.applies_to, examples), None)):
            raise InputError(f"{self._key}.prompt: no row has a value for each column that it uses.")
        texts = ["I do not know.", "No."] if self._settings.pairwise else ["I do not know."]
        try:
            verdict, reply = self._ask(example, texts, min(self._settings.retries, FIRST_RETRIES))
        except RequestFailed as error:
            raise InputError(f"{self._endpoint.name} {error.explained}. {self._advice(error.status)}.") from None
        if isinstance(verdict, Failure):
            raise InputError(f"{self._endpoint.name} {verdict.reason}, in a trial. Its reply ends: {reply[-200:]!r}")

    def _advice(self, status: int) -> str:
        if status in DENIED:
            return f"Check the key in {self._settings.token_env}" if self._settings.token_env else "No key was sent"
        if status == HTTPStatus.SERVICE_UNAVAILABLE:
            return "If the server is still loading its model, start again once it is ready"
        if status in REFUSED:
            causes = "Check `model` and `args`, and that the rubric and a prompt fit the judge's context"
            return f"{causes}. If it takes no temperature, set args: {{temperature: null}}"
        return f"Check that `url` is the base of a running API, and that it serves {self._settings.model}"

    def __call__(self, completions: Sequence[Completion], feedback: Feedback) -> list[float | Failure | None]:
        """Scores one completion, or one pair."""
        example, texts = completions[0].example, list(map(self._text, completions))
        warn_of_unseen_images(self._name, completions)
        if not self.rubric.applies_to(example):
            return [None] * len(completions)
        if self._settings.pairwise and texts[0] == texts[1]:
            return [0.5, 0.5]
        orders = [texts, texts[::-1]] if self._settings.pairwise else [texts]
        replies = [self._reply(completions, order) for order in orders]
        feedback.columns[f"{self._name}/reply"] = [reply.text for reply in replies]
        verdicts = [reply.verdict for reply in replies if not isinstance(reply.verdict, Failure)]
        if len(verdicts) < len(replies):
            return [next(x.verdict for x in replies if isinstance(x.verdict, Failure))] * len(completions)
        if not self._settings.pairwise:
            return [verdicts[0]]
        forward, backward = verdicts[0], 1 - verdicts[1]
        feedback.metrics[f"{self._name}/disagreement"] = [float(forward != backward)]
        return [(forward + backward) / 2, 1 - (forward + backward) / 2]

    def _text(self, completion: Completion) -> str:
        """What the judge reads of a completion or an episode: all but the thoughts."""
        answer = completion.answer(self._tokenizer)
        if not completion.messages:
            return answer
        *earlier, last = completion.messages
        shown = (x | {"content": without_thought(x["content"])} if x["role"] == "assistant" else x for x in earlier)
        return plain_transcript([*shown, last | {"content": answer}])

    def _reply(self, completions: Sequence[Completion], texts: Sequence[str]) -> Reply:
        """Stops the run unless a failure may be about these completions alone."""
        try:
            reply = self._ask(completions[0].example, texts, self._settings.retries)
        except RequestFailed as error:
            if error.status not in REFUSED:
                raise RewardError(f"{self._endpoint.name} {error.explained}, for {rows_of(completions)}.") from None
            reply = Reply(Failure(error.explained if error.explanation else f"{error}, as for a text that is too long"))
        self._failures = self._failures + 1 if isinstance(reply.verdict, Failure) else 0
        if isinstance(reply.verdict, Failure) and self._failures >= MOST_FAILURES:
            last = f"The last time, for {rows_of(completions)}, it {reply.verdict.reason}"
            raise RewardError(f"{self._endpoint.name} failed {MOST_FAILURES} times in a row. {last}.")
        return reply

    def _ask(self, example: Example, texts: Sequence[str], retries: int) -> Reply:
        """A judge that leaves out its verdict is reminded once."""
        messages = [user(self.rubric.question(example, texts))]
        for _ in range(2):
            reply, is_cut = self._chat(messages, retries)
            logged = self._endpoint.without_token(reply)[-LOGGED_CHARACTERS:]
            if is_cut:  # any verdict in it may be a draft
                return Reply(
                    Failure("reached `max_tokens`, which its `args` can raise, or the end of its context"), logged
                )
            if (verdict := verdict_in(reply, self._settings)) is not None:
                return Reply(verdict, logged)
            messages = [*messages, assistant(reply), user(self.rubric.instruction)]
        expected = "A, B or tie" if self._settings.pairwise else f"0 to its max_score of {self._settings.max_score:g}"
        return Reply(Failure(f"gave no verdict of {expected}"), logged)

    def _chat(self, messages: list[Message], retries: int) -> tuple[str, bool]:
        """The text of the reply, and whether it was cut short."""
        fields = {name: x for name, x in ({"temperature": 0} | self._settings.args).items() if x is not None}
        match self._endpoint.post(fields | {"model": self._settings.model, "messages": messages}, retries):
            case {"choices": [{"message": dict(message)} as choice, *_]}:
                content = message.get("content") or ""
                if isinstance(content, list):
                    content = "".join(part.get("text", "") for part in content if isinstance(part, dict))
                return str(content), choice.get("finish_reason") == "length"
        raise RequestFailed("did not answer as a chat endpoint does")
