"""Names each way through the user's code that leads to a collective, and tells the kernel of it."""

from nbdist.protocol.routes import RouteTaken
from nbdist.rank.core.context import Context
from nbdist.rank.introspect.routes import Path, key_of, place_at

MOST_ROUTES = 2048
MOST_PLACES = 32


class RouteBook:
    """A collective carries only a number, since each is written to a file and sent."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._keys: dict[Path, int] = {}

    def key_of(self, path: Path) -> int:
        """0 if it is not known."""
        if (key := self._keys.get(path)) is not None:
            return key
        if not path or len(self._keys) >= MOST_ROUTES:
            return 0
        key = self._keys[path] = key_of(path)
        try:
            places = tuple(place_at(*entry) for entry in reversed(path[-MOST_PLACES:]))
        except Exception as error:  # the call must still go out
            self._context.switch_off("Finding where the ranks' paths part", error)
        else:
            self._context.emit(RouteTaken(key, places))
        return key
