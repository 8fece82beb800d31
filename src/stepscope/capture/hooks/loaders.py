"""The settings of the DataLoader behind each batch."""

from contextlib import suppress
from typing import Any

from stepscope.capture.compiled_code import uncompiled
from stepscope.capture.hooks.patching import Hooks, imported

# An iterator reads this, the name of its annotation, for each batch. A hook on it stays out of the loader's stacks.
_NAME = "_profile_name"
_SETTINGS = {
    "num_workers": "_num_workers",
    "prefetch_factor": "_prefetch_factor",
    "pin_memory": "_pin_memory",
    "persistent_workers": "_persistent_workers",
}


class LoaderHooks(Hooks):
    def install(self) -> None:
        iterator_type = imported("torch.utils.data.dataloader", "_BaseDataLoaderIter")
        if iterator_type and not hasattr(iterator_type, _NAME):
            self.put(
                iterator_type,
                _NAME,
                property(uncompiled(self._torch, self._read_name), uncompiled(self._torch, _write_name)),
            )

    def _read_name(self, iterator: Any) -> Any:
        if _NAME not in (state := vars(iterator)):
            raise AttributeError(_NAME)
        with suppress(Exception):
            if self._torch.autograd._profiler_enabled():
                settings = {key: state.get(name) for key, name in _SETTINGS.items()}
                settings["batch_size"] = getattr(state.get("_index_sampler"), "batch_size", None)
                settings["first_batch"] = state.get("_num_yielded") == 0
                known = {key: value for key, value in settings.items() if type(value) in (int, bool)}
                self.label(str(state[_NAME]), known)
        return state[_NAME]


def _write_name(iterator: Any, name: str) -> None:
    vars(iterator)[_NAME] = name
