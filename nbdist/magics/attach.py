"""`%dist_attach`: watch processes that something else starts."""

from dataclasses import replace

from IPython.core.magic import line_magic, magics_class

from nbdist.cli.options import add_attach_options, add_record_option, attach_options
from nbdist.launching.multinode import attachment
from nbdist.magics.base import DistMagics, add_replace_option, documented_by, magic_parser

ATTACH = magic_parser(
    "%dist_attach [OPTIONS]",
    "Wait for processes that something else starts, such as Ray. They join through "
    "`nbdist attach -- COMMAND` or nbdist.attach(), and nbdist never ends them.",
    "%dist_attach --listen 10.0.0.5",
)
add_attach_options(ATTACH)
add_record_option(ATTACH)
ATTACH.add_argument("--hold", action="store_true", help="pause processes as they join or fail")
add_replace_option(ATTACH)


@magics_class
class AttachMagics(DistMagics):
    @line_magic
    @documented_by(ATTACH)
    def dist_attach(self, line: str) -> None:
        options = self.parse(ATTACH, line)
        assert self.shell is not None
        stepping = self.shell.magics_manager.registry["SteppingMagics"]
        given = replace(attach_options(options), hold=options.hold)
        stepping.begin(attachment(given), options.record, replace=options.replace)
