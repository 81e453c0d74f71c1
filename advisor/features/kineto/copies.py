"""Copies between the host and the device."""

from collections import defaultdict
from typing import Literal

from advisor.features.kineto.attribution import Attribution
from advisor.features.kineto.kernel_names import DOWNLOAD, UPLOAD
from advisor.features.kineto.launches import Launches
from advisor.features.kineto.steps import Steps
from advisor.features.kineto.table import NONE
from advisor.model.base import Site
from advisor.model.trace import Copy

HostMemory = Literal["pageable", "pinned", "unknown"]


def find_copies(launches: Launches, attribution: Attribution, steps: Steps) -> list[Copy]:
    copies = launches[launches.work.named(f"{UPLOAD}|{DOWNLOAD}")]
    work = copies.work
    groups: dict[tuple[Site | None, str], list[int]] = defaultdict(list)
    for row, site in enumerate(attribution.sites(copies.calls)):
        groups[site, work.name_of(row)].append(row)
    found = [
        Copy(
            site=site,
            direction="upload" if name.startswith(UPLOAD) else "download",
            memory=_host_memory(name),
            calls=steps.per_step(len(rows)),
            device_ms=steps.ms_per_step(work.duration[rows].sum()),
            bytes=None if NONE in work.size[rows] else round(steps.per_step(work.size[rows].sum())),
        )
        for (site, name), rows in groups.items()
    ]
    return sorted(found, key=lambda copy: -copy.device_ms)


def upload_ms(copies: list[Copy], memory: HostMemory) -> float | None:
    uploads = [copy for copy in copies if copy.direction == "upload"]
    if uploads and all(copy.memory == "unknown" for copy in uploads):
        return None
    return round(sum(copy.device_ms for copy in uploads if copy.memory == memory), 6)


def _host_memory(name: str) -> HostMemory:
    if "Pageable" in name:
        return "pageable"
    return "pinned" if "Pinned" in name else "unknown"
