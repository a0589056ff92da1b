"""Decides how many workers hold a model on a cluster, and on which nodes."""

from dataclasses import dataclass
from types import ModuleType

from modelgym_cli.errors import UnavailableError, listing
from modelgym_cli.jobs.pools import Node, type_of, working_nodes


@dataclass(frozen=True, kw_only=True)
class Workers:
    """The workers to ask for, each with one CPU. The work begins as soon as one of them has a place."""

    count: int
    has_gpu: bool = False
    """Whether each worker gets a GPU of its own. Otherwise it sees none."""
    gpu_type: str | None = None
    """Ray's name for the type that this GPU must be of."""


def cpu_workers(ray: ModuleType) -> Workers:
    """Return a worker for each node, since ONNX Runtime spreads one run over all of a machine's cores."""
    count = sum(node["Resources"].get("CPU", 0) >= 1 for node in working_nodes(ray))
    if not count:
        raise UnavailableError("No node of the cluster offers a CPU.", "Add one with `ray start --address`.")
    return Workers(count=count)


def gpu_workers(ray: ModuleType, gpu_name: str | None) -> Workers:
    """Return a worker for each GPU of the type to which CUDA gives this name, or with no name for each GPU."""
    # This is how a node comes by its type, and Ray has no public name for it.
    from ray._private.accelerators import NvidiaGPUAcceleratorManager

    wanted = NvidiaGPUAcceleratorManager._gpu_name_to_accelerator_type(gpu_name)
    count = sum(map(_gpu_places, working_nodes(ray, wanted)))
    if not count:
        found = listing(sorted({type_of(node) or "unnamed" for node in working_nodes(ray) if _gpu_places(node)}))
        needs = f"was built on {gpu_name}, so it needs a GPU of the type {wanted}" if wanted else "needs a GPU"
        raise UnavailableError(
            f"The engine {needs}. The cluster's GPUs: {found}.",
            "Add a node that offers one and a CPU, or build the engine for a GPU that the cluster has. "
            "The model's ONNX file runs without a GPU.",
        )
    return Workers(count=count, has_gpu=True, gpu_type=wanted)


def _gpu_places(node: Node) -> int:
    return int(min(node["Resources"].get(name, 0) for name in ("GPU", "CPU")))
