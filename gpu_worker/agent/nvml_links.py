"""The NVML calls that tell how devices are connected."""

from collections import Counter
from collections.abc import Sequence
from itertools import combinations

import pynvml

from vramq.broker.links import FARTHEST, Link
from vramq.gpu_worker.agent.nvml import Device, Handle, open_device, optional

_SWITCH = "switch"


def read_links(devices: Sequence[Device]) -> list[Link]:
    handles = {device.position: open_device(device) for device in devices}
    peers = {position: _nvlink_peers(handle) for position, handle in handles.items()}
    links = []
    for first, second in combinations(devices, 2):
        a, b = first.position, second.position
        level = optional(pynvml.nvmlDeviceGetTopologyCommonAncestor, handles[a], handles[b])
        direct = peers[a][second.bus_id or ""]
        switched = min(peers[a][_SWITCH], peers[b][_SWITCH])
        if level is not None or direct or switched:
            pcie_level = FARTHEST if level is None else level
            links.append(Link(a, b, pcie_level, direct or switched, bool(switched and not direct)))
    return links


def _nvlink_peers(handle: Handle) -> Counter[str]:
    """Counts a device's active NVLinks by the bus id at their other end, or as _SWITCH."""
    peers: Counter[str] = Counter()
    for link in range(pynvml.NVML_NVLINK_MAX_LINKS):
        if not optional(pynvml.nvmlDeviceGetNvLinkState, handle, link):
            continue
        kind = optional(pynvml.nvmlDeviceGetNvLinkRemoteDeviceType, handle, link)
        if kind == pynvml.NVML_NVLINK_DEVICE_TYPE_SWITCH:
            peers[_SWITCH] += 1
        elif pci := optional(pynvml.nvmlDeviceGetNvLinkRemotePciInfo, handle, link):
            peers[pci.busId] += 1
    return peers
