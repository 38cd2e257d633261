"""Reads evidence on failures from a rank's live objects, for `diagnose.live.failures`."""

from nbdist.rank.probes.cuda import CudaProbe
from nbdist.rank.probes.ddp import DdpProbe
from nbdist.rank.probes.device_asserts import DeviceAsserts
from nbdist.rank.probes.failure import FailureProbe
from nbdist.rank.probes.rendezvous import RendezvousProbe
from nbdist.rank.probes.settings import SettingsProbe
from nbdist.rank.probes.software import SecretsProbe, VersionsProbe
from nbdist.rank.probes.workers import WorkerProbe
from nbdist.rank.probes.zero import ZeroOrderProbe

PROBES = (
    SecretsProbe,
    VersionsProbe,
    FailureProbe,
    CudaProbe,
    DdpProbe,
    DeviceAsserts,
    RendezvousProbe,
    SettingsProbe,
    WorkerProbe,
    ZeroOrderProbe,
)
