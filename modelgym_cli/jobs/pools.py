"""Asks a cluster's nodes what they are, and groups them by Ray's accelerator type."""

import json
import os
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import Any

from modelgym_cli.errors import InputError, UnavailableError, first_line, listing
from modelgym_cli.trt.cuda import Gpu, names_gpu
from modelgym_cli.trt.sdk import sdk_choice
from modelgym_cli.version import __version__

# A node with GPUs has one unit of a resource that is named by this and their type.
TYPE_RESOURCE = "accelerator_type:"

_ANSWER_SECONDS = 120
# It runs as a step does, in a process of its own. Its first line works in every release.
_QUESTION = f"""
from modelgym_cli.version import __version__; print("version", __version__, flush=True)
if __version__ == {__version__!r}:
    from modelgym_cli.jobs.machine import describe; print("machine", describe())
"""

# One entry of `ray.nodes()`.
Node = Mapping[str, Any]


@dataclass(frozen=True, kw_only=True)
class Pool:
    """Nodes on which a build gives the same engine."""

    gpu_type: str | None
    """Ray's name for their GPUs, such as 'H100'. None is for a cluster without any."""
    gpu: Gpu | None
    """What CUDA says of those. It is None where they are only declared."""
    sdks: Mapping[str, str]
    """A hash of the installed release, for each value of --sdk."""
    default_sdk: str
    """The driver's MGYM_SDK, or else the nodes'."""

    def sdk_digest(self, choice: str | None) -> str:
        """Return a hash of the SDK that a build with this --sdk would use."""
        return self.sdks[sdk_choice(choice or self.default_sdk)]


@dataclass(frozen=True, kw_only=True)
class Pools:
    """The pool of each node that can run a step."""

    by_address: Sequence[tuple[str, Pool]]

    def named(self, name: str | None, option: str) -> Pool:
        """Return the pool with this GPU, or with no name the only one. `option` is how the user gives a name."""
        types = sorted({pool.gpu_type for _, pool in self.by_address if pool.gpu_type})
        found = types if name is None else self._matching(name)
        if name is not None and not found:
            raise UnavailableError(
                f"{option} asks for {name}, which the cluster lacks. Its GPU types: {listing(types)}.",
                f"Add a node that has one, or change {option}.",
            )
        if len(found) > 1:
            raise InputError(f"The cluster has several GPU types: {listing(found)}.", f"Choose with {option}.")
        return self._of_type(found[0] if found else None)

    def _matching(self, name: str) -> list[str]:
        names = {pool.gpu_type: pool.gpu.name if pool.gpu else "" for _, pool in self.by_address if pool.gpu_type}
        return [name] if name in names else sorted(each for each in names if names_gpu(name, f"{each} {names[each]}"))

    def _of_type(self, gpu_type: str | None) -> Pool:
        # The order must not be Ray's, which changes from run to run.
        members = sorted((each for each in self.by_address if each[1].gpu_type == gpu_type), key=lambda at: repr(at[1]))
        first_address, first = members[0]
        for address, pool in members:
            if (str(pool.gpu), pool.sdks, pool.default_sdk) != (str(first.gpu), first.sdks, first.default_sdk):
                what = "SDKs" if str(pool.gpu) == str(first.gpu) else f"GPUs, {first.gpu} and {pool.gpu}"
                raise UnavailableError(
                    f"The {gpu_type or 'CPU'} nodes at {first_address} and {address} have different {what}. "
                    "An engine from one may not load on the other.",
                    "Make them alike, or take one out of the cluster.",
                )
        return first


def working_nodes(ray: ModuleType, gpu_type: str | None = None) -> list[Node]:
    """Return the live nodes that have this type of GPU, or with None all that can run a step."""
    alive = [node for node in ray.nodes() if node["Alive"]]
    if gpu_type:
        return [node for node in alive if type_of(node) == gpu_type]
    return [node for node in alive if node["Resources"].get("CPU") or type_of(node)]


def survey(ray: ModuleType) -> Pools:
    """Ask every node that can run a step about itself, and refuse one whose mgym is not the driver's."""
    nodes = working_nodes(ray)
    if not nodes:
        raise UnavailableError("The cluster has no node with a CPU or a GPU.", "Add one with `ray start --address`.")
    ask = ray.remote(num_cpus=0)(_asker())
    answers = [ask.options(label_selector={"ray.io/node-id": node["NodeID"]}).remote(_QUESTION) for node in nodes]
    pools = []
    for node, answer in zip(nodes, answers, strict=True):
        address = node["NodeManagerAddress"]
        try:
            pools.append((address, _read_answer(node, ray.get(answer, timeout=_ANSWER_SECONDS))))
        except ray.exceptions.RayError as error:
            message = f"The node at {address} did not answer: {first_line(error)}"
            raise UnavailableError(message, "Run again, or take it out of the cluster.") from error
    return Pools(by_address=pools)


def _asker() -> Callable[[str], subprocess.CompletedProcess[str]]:
    # Ray sends a nested function whole. Any other it sends by name, which a node without mgym could not import.
    def ask(question: str) -> subprocess.CompletedProcess[str]:
        return subprocess.run([sys.executable, "-c", question], capture_output=True, text=True, errors="replace")

    return ask


def _read_answer(node: Node, answer: subprocess.CompletedProcess[str]) -> Pool:
    said = {word: rest for word, _, rest in (line.partition(" ") for line in answer.stdout.splitlines())}
    last_error = answer.stderr.strip().rpartition("\n")[2]
    if "machine" not in said:
        is_other = said.get("version", __version__) != __version__
        problem = f"has mgym {said['version']}" if is_other else f"cannot run mgym ({last_error})"
        raise UnavailableError(
            f"The {type_of(node) or 'CPU'} node at {node['NodeManagerAddress']} {problem}.",
            f"Install mgym {__version__}, as here, for {answer.args[0]} on that node.",
        )
    machine = json.loads(said["machine"])
    gpu_type = type_of(node)
    return Pool(
        gpu_type=gpu_type,
        gpu=Gpu(**machine["gpu"]) if machine["gpu"] else None,
        sdks=machine["sdks"],
        default_sdk=os.environ.get("MGYM_SDK") or machine["default_sdk"],
    )


def type_of(node: Node) -> str | None:
    """Return Ray's name for a node's GPUs, if it has any."""
    resources = node["Resources"]
    types = [name.removeprefix(TYPE_RESOURCE) for name in resources if name.startswith(TYPE_RESOURCE)]
    return types[0] if types and resources.get("GPU") else None
