"""How many workers a cluster gets, and what each asks Ray for."""

from typing import NamedTuple

_MOST_CORES_A_GPU, _CORES_A_NEW_GPU = 16, 3  # The smallest machines with a GPU have 4.
_BYTES_A_PROCESS, _COPIES_OF_WEIGHTS = 0.7e9, 3  # as they came, as the engine packs them, and as Ray holds them


class Pool(NamedTuple):
    workers: int  # that the machines have room for now
    cores: int  # of each
    gpus: int
    memory: int


def memory_for(model_bytes: int) -> int:
    return int(_BYTES_A_PROCESS + _COPIES_OF_WEIGHTS * model_bytes)


def uses_gpus(nodes: list[dict[str, float]], device: str | None) -> bool:
    if device not in (None, "cpu", "cuda"):
        raise ValueError(f"on a cluster, Ray gives each worker its device; pass --device cpu or cuda, not {device}")
    return device == "cuda" or (device is None and any(node.get("GPU", 0) >= 1 for node in nodes))


def pool_for(nodes: list[dict[str, float]], device: str | None, memory: int) -> Pool:
    """From each machine's resources: a worker for each GPU, or else for each core, as far as the memory goes.

    A machine's cores are shared among its workers. With no machine to work on, Ray is left to ask for one.
    """
    gpus = int(uses_gpus(nodes, device))
    kind = "GPU" if gpus else "CPU"
    working = [node for node in nodes if node.get(kind, 0) >= 1]
    if not working:
        return Pool(0, _CORES_A_NEW_GPU if gpus else 1, gpus, memory)
    counts = [int(min(node[kind], node.get("memory", 0) // memory)) for node in working]
    if not any(counts):
        raise MemoryError(
            f"a worker needs {memory / 1e9:.1f} GB for this model, and no machine of the cluster offers Ray that much; "
            "add a larger one, or use a smaller model"
        )
    cores = min(int(node.get("CPU", 0) // count) for node, count in zip(working, counts, strict=True) if count)
    return Pool(sum(counts), min(cores, _MOST_CORES_A_GPU), gpus, memory)
