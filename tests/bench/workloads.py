"""The workloads of `pskv-worker bench`, as the other contenders need to know them."""

from typing import NamedTuple

TABLE_ROWS, ROW_FLOATS, STEP_ROWS = 1_000_000, 64, 4096

BAG_SIZES = [1] * 20 + [3, 3, 8, 8, 20, 20]  # a sample's ids in each table of the click model


class Workload(NamedTuple):
    name: str
    key_floats: list  # for sparse, those of a step's rows
    steps: int  # timed in a run with two workers
    flags: tuple = ()  # of pskv-worker bench, if its name is not enough

    @property
    def bytes(self):
        return 4 * sum(self.key_floats)


def _resnet50():
    def convolution(inputs, outputs, kernel):
        return [outputs * inputs * kernel * kernel, outputs, outputs]

    sizes, inputs = convolution(3, 64, 7), 64
    for stage, blocks in enumerate((3, 4, 6, 3)):
        narrow = 64 << stage
        for block in range(blocks):
            sizes += convolution(inputs, narrow, 1) + convolution(narrow, narrow, 3)
            sizes += convolution(narrow, 4 * narrow, 1)
            sizes += convolution(inputs, 4 * narrow, 1) if block == 0 else []
            inputs = 4 * narrow
    return [*sizes, 1000 * inputs, 1000]


# MXNet's servers keep one optimizer for all keys, so sparse comes after the dense ones.
WORKLOADS = {
    workload.name: workload
    for workload in [
        Workload("big", [16 << 20], 5),
        Workload("resnet50", _resnet50(), 5),
        Workload("small", [256] * 1000, 200),
        Workload("tiny", [1], 1500),
        Workload("sparse", [STEP_ROWS * ROW_FLOATS], 100),
        Workload("shaped", [8 << 20], 2, ("--workload", "big", "--key-bytes", "32M")),
    ]
}
