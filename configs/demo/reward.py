"""The demo's reward. A reward is any function like this one: texts in, a number for each out."""


def about_twelve_words(completions: list[str]) -> list[float]:
    """1 for an answer of twelve words, and 0.05 less for each word too many or too few."""
    return [1 - 0.05 * abs(len(completion.split()) - 12) for completion in completions]
