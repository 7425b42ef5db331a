"""The demo's reward. A reward is any function like this one: texts in, a number for each out."""


def about_eight_words(completions: list[str]) -> list[float]:
    """1 for an answer of eight words, and 0.05 less for each word too many or too few."""
    return [1 - 0.05 * abs(len(completion.split()) - 8) for completion in completions]
