"""A run's best/: the model of the evaluated step with the best `eval.metric`."""

import shutil
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from safetensors import SafetensorError

from jaxrl.errors import log
from jaxrl.formats.files import whole_folder
from jaxrl.formats.stores import StoreError
from jaxrl.run.eval_history import EvalHistory
from jaxrl.run.final import exported_step, has_readable_weights
from jaxrl.run.folder import RunFolder

Export = Callable[[int, Path], None]  # writes the model of a step into a folder


class BestModel:
    """Keeps best/ in line with the evaluations.

    A model is written to .best/<step>, and then renamed. The one that it replaces goes back there for as long as a
    checkpoint would need it, since a run that resumes from that checkpoint forgets every later evaluation.
    """

    def __init__(self, folder: RunFolder, history: EvalHistory, done: int) -> None:
        self._folder, self._history, self._store = folder, history, folder.path / ".best"
        if folder.best.exists() and not has_readable_weights(folder.best):
            self._set_aside("cannot be read")
        if done and (step := exported_step(folder.best) or 0) > done:
            log.info(f"best/ was from step {step}, which the run now takes again, so it goes back too.")
            self._put_away(step)
        for path in self._store.glob("*"):
            if not path.name.isdecimal() or int(path.name) > done:
                self._remove(path)

    def update(self, step: int, export: Export) -> None:
        """Makes best/ the best of the models that still exist. `step` is that of the weights in the engine."""
        try:
            ranked = self._history.ranked(self._history.values.keys() - {0})
            if (best := next((x for x in ranked if x == step or self._is_kept(x)), None)) is not None:
                self._replace_by(best, export)
            self._remove_unneeded()
        except (OSError, SafetensorError, StoreError) as error:  # the run is worth more than this copy
            log.warning(f"{self._folder.shown(self._folder.best)} could not be brought up to date: {error}")

    def describe(self) -> str:
        """The run's closing lines on it, if it has any."""
        name, values, step = self._history.name, self._history.values, exported_step(self._folder.best)
        if step is None or step not in values:
            return ""
        place = self._folder.shown(self._folder.best)
        text = f"The best model, from step {step} with a held-out {name} of {values[step]:.3f}, is in {place}"
        if (first := next(iter(self._history.ranked(values)), step)) == 0:
            text += f"\nNo evaluated step beat the model before training, which had {values[0]:.3f}."
        elif first != step:
            text += f"\nStep {first} had {values[first]:.3f}, but the run no longer has its weights."
        return text + "\n"

    def _is_kept(self, step: int) -> bool:
        is_exported = step == exported_step(self._folder.best) or step in self._stored()
        return is_exported or (step in self._folder.saved_steps() and not self._folder.damaged_file(step))

    def _replace_by(self, step: int, export: Export) -> None:
        best, old = self._folder.best, exported_step(self._folder.best)
        if old == step:
            return
        if not (stored := self._store / str(step)).exists():
            with whole_folder(stored) as scratch:
                export(step, scratch)
        if old in self._history.values and old < step:
            self._put_away(old)
        elif best.exists():  # it did not lose to a later step, and may still be wanted
            self._set_aside("was not chosen by the present rewards, eval settings and rows")
        stored.rename(best)

    def _set_aside(self, reason: str) -> None:
        kept = self._folder.best.rename(self._folder.new_earlier_folder() / self._folder.best.name)
        log.warning(f"best/ {reason}. It is now {self._folder.shown(kept)}.")

    def _put_away(self, step: int) -> None:
        self._store.mkdir(exist_ok=True)
        if (stored := self._store / str(step)).exists():
            self._remove(stored)
        self._folder.best.rename(stored)

    def _remove_unneeded(self) -> None:
        stored, needed = self._stored(), set[int]()
        for saved in self._folder.saved_steps():
            needed |= set(self._history.ranked([saved, *(step for step in stored if step < saved)])[:1]) - {saved}
        for step in stored - needed:
            self._remove(self._store / str(step))
        with suppress(OSError):  # unless it is empty
            self._store.rmdir()

    def _stored(self) -> set[int]:
        return {int(path.name) for path in self._store.glob("*") if path.name.isdecimal()}

    def _remove(self, path: Path) -> None:
        """Renames it first, so that a kill cannot leave half of a model under its step's name."""
        shutil.rmtree(path.rename(path.with_name(f".{path.name}.removed")), ignore_errors=True)
