"""The first words of reviews, which are model-written. The held-out ones are about other things than the rest."""

import random
from itertools import product

SUBJECTS = """
    film, movie, plot, acting, ending, script, soundtrack, cast, dialogue, sequel, series, pilot, documentary, novel,
    book, story, writing, first chapter, translation, album, concert, play, show, performance, game, exhibition, hotel,
    room, service, staff, food, dinner, breakfast, dessert, coffee, menu, restaurant, flight, tour, trip, course,
    lecture, app, camera, laptop, battery, screen, delivery
"""
STARTS = ("The", "I thought the", "Honestly, the", "Overall, the", "To me, the", "We found that the")
VERBS = ("was", "is", "felt", "seemed", "turned out to be", "was really", "was a bit", "ended up being")


def training_rows() -> list[dict[str, str]]:
    return _rows(1024, is_held_out=False)


def held_out_rows() -> list[dict[str, str]]:
    return _rows(96, is_held_out=True)


def _rows(count: int, is_held_out: bool) -> list[dict[str, str]]:
    subjects = [x.strip() for place, x in enumerate(SUBJECTS.split(",")) if (place % 4 == 0) == is_held_out]
    openings = random.Random(0).sample(list(product(STARTS, subjects, VERBS)), count)
    return [{"prompt": " ".join(words)} for words in openings]
