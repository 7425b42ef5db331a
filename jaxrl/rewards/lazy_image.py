"""A Pillow image that is decoded when its pixels are first needed."""

import threading
from typing import Any

from PIL import Image

from jaxrl.data.images.files import ImageFile


class LazyImage(Image.Image):
    """Knows its size and mode from the start. Once it is decoded, it is a plain Pillow image."""

    def __init__(self, file: ImageFile) -> None:
        super().__init__()
        self._size, self._mode, self._file, self._lock = file.size, "RGB", file, threading.Lock()

    def load(self) -> Any:
        with self._lock:
            if isinstance(self, LazyImage):  # unless another thread has decoded it meanwhile
                vars(self).update(vars(self._file.open()))
                self.__class__ = Image.Image  # type: ignore[assignment]  # Pillow compares images by their class too
        return self.load()

    @property  # type: ignore[misc]
    def im(self) -> Any:
        self.load()
        return self.im

    def __eq__(self, other: object) -> bool:
        self.load()
        return self == other

    def __reduce_ex__(self, protocol: Any) -> Any:
        self.load()
        return self.__reduce_ex__(protocol)
