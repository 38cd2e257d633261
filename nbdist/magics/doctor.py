"""`%dist_doctor`: check the machine and a launch."""

from IPython.core.magic import line_magic, magics_class

from nbdist.api import runs
from nbdist.cli.options import add_doctor_options, launch_options
from nbdist.magics.base import DistMagics, documented_by, magic_parser
from nbdist.operations.doctor import examine
from nbdist.views.notebook import show_verdict

DOCTOR = magic_parser(
    "%dist_doctor [OPTIONS] [COMMAND]",
    "Check the driver, the GPUs, the port, free space and the libraries for a launch, without "
    "running its script. COMMAND is by default that of the last launch.",
    "%dist_doctor torchrun --nproc-per-node 4 train.py",
)
add_doctor_options(DOCTOR)


@magics_class
class DoctorMagics(DistMagics):
    @line_magic
    @documented_by(DOCTOR)
    def dist_doctor(self, line: str) -> None:
        options, command = self.parse_command(DOCTOR, line)
        given, latest = launch_options(options), runs.latest()
        show_verdict(examine(command, given, collectives=options.collectives, latest=latest))
