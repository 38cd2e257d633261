"""The user's lines behind the first steps: where the loader was made, where backward is called."""

import sys
from collections.abc import Callable
from typing import Any

from nbdist.protocol.records import Frame
from nbdist.rank.core.runtime import Runtime
from nbdist.rank.introspect.frames import user_frames, users_line

FEATURE = "Naming the DataLoader behind identical batches"


class Origins:
    def __init__(self, runtime: Runtime) -> None:
        self.lines: dict[str, Frame | None] = {}  # fields of `Lines`
        self.files: dict[str, None] = {}  # the user's, on the way to the training loop
        self.sampler = ""
        self.added: dict[int, Frame | None] = {}  # parameters made after a wrapper, by id
        self._runtime = runtime
        self._setting_up = True
        self._loaders: dict[int, Frame | None] = {}
        self._registration: Any = None
        runtime.patch("torch.utils.data.dataloader", "DataLoader.__init__", self._make, FEATURE)
        runtime.patch("torch.utils.data.dataloader", "DataLoader.__iter__", self._draw, FEATURE)

    def _make(self, call: Callable[..., Any], /, loader: Any, *args: Any, **kwargs: Any) -> Any:
        if self._setting_up and self._runtime.in_script:
            self._loaders[id(loader)] = users_line()
        return call(loader, *args, **kwargs)

    def _draw(self, call: Callable[..., Any], /, loader: Any) -> Any:
        """The last loader to be started before the first backward is the one for training."""
        if self._setting_up and self._runtime.in_script and id(loader) in self._loaders:
            self.lines["loader"] = self._loaders[id(loader)]
            self.sampler = type(getattr(loader.batch_sampler, "sampler", loader.sampler)).__name__
        return call(loader)

    def watch_additions(self) -> None:
        if self._setting_up and self._registration is None:
            modules = sys.modules["torch"].nn.modules.module
            self._registration = modules.register_module_parameter_registration_hook(self._add)

    def _add(self, _module: Any, _name: str, parameter: Any) -> None:
        self.added[id(parameter)] = users_line()

    def stop_watching_additions(self) -> None:
        if self._registration is not None:
            self._registration.remove()
            self._registration = None

    def note(self, name: str) -> None:
        """The script is training, and is now at the line of this name."""
        self._setting_up = False
        self.stop_watching_additions()
        self.lines[name] = users_line()
        self.files |= dict.fromkeys(f.f_code.co_filename for f in user_frames(sys._getframe(1)))
