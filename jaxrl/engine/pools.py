"""The threads that work beside a step."""

import os
from concurrent.futures import ThreadPoolExecutor
from functools import cache


@cache
def image_pool() -> ThreadPoolExecutor:
    """Pillow lets other threads run while it works."""
    return ThreadPoolExecutor(min(os.cpu_count() or 1, 16), "images")


@cache
def writer() -> ThreadPoolExecutor:
    """One thread, so that what is submitted later finds the earlier writes done."""
    return ThreadPoolExecutor(1, "writer")
