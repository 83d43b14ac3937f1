"""Whether torchrun has started several processes, and which of them this is."""

import os


def is_distributed() -> bool:
    return int(os.environ.get("WORLD_SIZE", "1")) > 1


def is_first_process() -> bool:
    return not is_distributed() or os.environ.get("RANK", "0") == "0"
