"""The connections between the cards of one host."""

from typing import NamedTuple

# NVML's levels of the PCIe tree, from nearest to farthest, with the labels of `nvidia-smi topo`.
PCIE_LABELS = {0: "BRD", 10: "PIX", 20: "PXB", 30: "PHB", 40: "NODE", 50: "SYS"}
LEGEND = (
    "NV4 is 4 NVLinks, and NVS4 is 4 through an NVSwitch. The rest is PCIe, from near to far: "
    "BRD, PIX, PXB, PHB, NODE, SYS."
)
FARTHEST = max(PCIE_LABELS)
# One NVLink is worth more than any path over PCIe.
NVLINK_SCORE = 100


class Link(NamedTuple):
    """The connection between the cards with two indices."""

    first: int
    second: int
    pcie_level: int
    nvlinks: int = 0
    is_switched: bool = False
    """Whether the NVLinks go through an NVSwitch."""

    @property
    def score(self) -> int:
        return NVLINK_SCORE * self.nvlinks + FARTHEST - self.pcie_level

    @property
    def label(self) -> str:
        if self.nvlinks:
            return f"{'NVS' if self.is_switched else 'NV'}{self.nvlinks}"
        return PCIE_LABELS.get(self.pcie_level, "?")
