"""The conformance suite's modes for device memory."""

from typing import NamedTuple

from tests.conformance.pair import ModeMesh
from tests.cuda import disguise, driver
from tests.support.needs import IS_THOROUGH
from tests.support.waiting import DEADLINE


class Mode(NamedTuple):
    """Where the tensors of a conformance run are, and the path that transfers must report."""

    path: str
    settings: tuple = ()  # the stand-in driver's settings that are switched on
    is_on_device: tuple = (True, True)  # here, and at the target


_MODES = {
    "tcp-gpu": Mode("staged"),
    "tcp-gpu-encrypted": Mode("staged"),
    "local-gpu_there": Mode("staged", is_on_device=(False, True)),
    "local-gpu_remappable": Mode("staged", ("is_remappable",)),
    "local-gpu": Mode("cuda-ipc"),
    "rdma-gpu": Mode("staged"),
}
if IS_THOROUGH:
    for name in ("tcp-gpu_unpinned", "tcp-gpu_unpinned-encrypted"):
        _MODES[name] = Mode("staged", ("cannot_pin",))
    _MODES["tcp-gpu_here"] = Mode("staged", is_on_device=(True, False))
    _MODES["rdma-gpu_dma_buf"] = Mode("dma-buf", ("has_dma_buf",))


def available():
    return [name for name, mode in _MODES.items() if not (driver.IS_REAL and mode.settings)]


class CudaMesh(ModeMesh):
    def __init__(self, url, mode):
        super().__init__(url, mode)
        self._expected = _MODES[mode]
        self._settings = dict.fromkeys(self._expected.settings, True)
        disguise.put_on(self._expected.is_on_device[0], **self._settings)

    def target(self, alias=None, **options):
        is_on_device, settings = self._expected.is_on_device[1], self._settings
        options["prepare"] = lambda it: disguise.put_on(is_on_device, **settings)
        return super().target(alias, **options)

    def pair(self, **options):
        pair = super().pair(**options)
        transfer = pair.regions(8).submit("read", [(0, 0, 8)])
        transfer.wait(DEADLINE)
        # A real driver exports no page-locked memory to another process.
        assert transfer.path != "host" if driver.IS_REAL else transfer.path == self._expected.path
        pair.unregister_everything()
        return pair
