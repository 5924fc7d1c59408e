"""The resident memory and the descriptors of processes over time, and whether they are flat."""

import os
import time
from collections import defaultdict
from pathlib import Path

import numpy as np

MIB = 1 << 20
SAMPLE_GAP_S = 0.25
# What the last quarter may have over the higher of the first two.
SLACK_BYTES, SLACK_SHARE = 2 * MIB, 0.05
# Peers come and go, and each has a few.
SLACK_DESCRIPTORS = 4


class Levels:
    def __init__(self) -> None:
        self._samples = defaultdict(list)
        self._next_s = 0.0

    def sample(self, pids: dict[str, int]) -> None:
        """Does nothing if it is too soon. A name must stand for the same process every time."""
        now_s = time.monotonic()
        if now_s < self._next_s:
            return
        self._next_s = now_s + SAMPLE_GAP_S
        for name, pid in pids.items():
            pages = int(Path(f"/proc/{pid}/statm").read_text().split()[1])
            if pages:  # else it has just died, which the caller will report
                resident = pages * os.sysconf("SC_PAGE_SIZE")
                self._samples[name].append((now_s, resident, len(os.listdir(f"/proc/{pid}/fd"))))

    def rise_bytes(self, name: str) -> int:
        """From the first sample to the highest."""
        resident = [row[1] for row in self._samples[name]]
        return max(resident) - resident[0]

    def judge(self, percentile: float) -> list[str]:
        """Prints that percentile of each quarter of a process's time, and returns what grew."""
        print(f"{'':20}{'Resident MiB':>16}{'Descriptors':>52}")
        print(f"{'':12} Seconds   First{'By quarter':>32}    Peak{'By quarter':>20}")
        faults = []
        for name, rows in self._samples.items():
            samples = np.array(rows)
            assert len(samples) >= 8, f"the run is too short to judge {name}"
            quarters = [
                np.percentile(part, percentile, axis=0) for part in np.array_split(samples, 4)
            ]
            _, resident, descriptors = np.transpose(quarters)
            print(
                f"{name:12}{samples[-1, 0] - samples[0, 0]:8.0f}",
                *(f"{each / MIB:8.1f}" for each in (samples[0, 1], *resident, max(samples[:, 1]))),
                *(f"{each:5.0f}" for each in descriptors),
                sep="",
            )
            early = max(resident[:2])
            if resident[3] > early * (1 + SLACK_SHARE) + SLACK_BYTES:
                faults.append(f"{name} grew by {(resident[3] - early) / MIB:.1f} MiB")
            gain = descriptors[3] - max(descriptors[:2])
            if gain > SLACK_DESCRIPTORS:
                faults.append(f"{name} gained {gain:.0f} descriptors")
        return faults
