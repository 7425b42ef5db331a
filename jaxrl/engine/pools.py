"""The threads that work beside a step. None starts before it has work."""

import os
from concurrent.futures import ThreadPoolExecutor

image_pool = ThreadPoolExecutor(min(os.cpu_count() or 1, 16), "images")  # Pillow lets other threads run as it decodes
writer = ThreadPoolExecutor(1, "writer")  # one, so that a later write finds the earlier ones done
