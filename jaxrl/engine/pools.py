"""The threads that work beside a step."""

import os
from concurrent.futures import ThreadPoolExecutor
from functools import cache


@cache
def image_pool() -> ThreadPoolExecutor:
    """Returns the threads that decode images. Pillow lets other threads run while it works."""
    return ThreadPoolExecutor(min(os.cpu_count() or 1, 16), "images")


@cache
def writer() -> ThreadPoolExecutor:
    """Returns the one thread that writes files, so that a later write finds the earlier ones done."""
    return ThreadPoolExecutor(1, "writer")
