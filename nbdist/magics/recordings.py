"""`%dist_save` and `%dist_open`."""

from IPython.core.magic import line_magic, magics_class

from nbdist.api import runs, searches
from nbdist.magics.base import DistMagics, documented_by, magic_parser

SAVE = magic_parser(
    "%dist_save FILE",
    "Write the current run so far to a recording, with its stacks and variables as they are now.",
    "%dist_save before.nbdist",
)
SAVE.add_argument("file", metavar="FILE", help="a new file, by custom NAME.nbdist")

OPEN = magic_parser(
    "%dist_open [--replace] FILE",
    "Open a recording. A detached or held run is taken up again, and any other is shown as it "
    "ended.",
    "%dist_open night.nbdist",
)
OPEN.add_argument("file", metavar="FILE", help="a recording, from --record or %%dist_save")
OPEN.add_argument("--replace", action="store_true", help="end this notebook's own live ranks")


@magics_class
class RecordingMagics(DistMagics):
    @line_magic
    @documented_by(SAVE)
    def dist_save(self, line: str) -> None:
        file = self.cluster.save(self.parse(SAVE, line).file)
        print(f"Wrote {file}. Secrets that nbdist could recognise are masked.")

    @line_magic
    @documented_by(OPEN)
    def dist_open(self, line: str) -> None:
        options = self.parse(OPEN, line)
        cluster = runs.open_instead(options.file, replace=options.replace)
        searches.stop()
        assert self.shell is not None
        self.shell.magics_manager.registry["SteppingMagics"].show(cluster)
