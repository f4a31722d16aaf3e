"""A pool of workers on a running Ray cluster, whose nodes need fedloom but not the data."""

import io
import logging
import pickle
import socket
import sys
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

from ...common.data.image_batches import ImageSource
from ...common.errors import FedloomError, InputError
from ...common.invite import Address
from ...common.settings import MachineSettings
from ...common.user_modules import USER_MODULE_PREFIX
from .pool import MAX_ATTEMPTS, TensorPickler
from .work_items import WorkerData, WorkItem

CLIENT, CLIENT_PORT, NODE_PORT = "ray://", 10001, 6379  # the ports are Ray's defaults
WHICH_ADDRESS = (
    f"Give HOST:{NODE_PORT} on a machine that is one of the cluster's nodes, and "
    f"{CLIENT}HOST:{CLIENT_PORT} on any other."
)

T = TypeVar("T")


class RayPool:
    """A pool that runs simulation work as Ray tasks, and sends the data to each node once."""

    def __init__(self, address: str, size: int | None, machine: MachineSettings) -> None:
        self._ray, self._data = _connect(address), dict[object, Any]()
        # Not cluster_resources(), which is empty for a moment after a cluster has started.
        nodes = [node["Resources"] for node in self._ray.nodes() if node["Alive"]]
        cpus = machine.threads
        on_gpu = sum(min(node.get("CPU", 0) // cpus, node.get("GPU", 0) // 1) for node in nodes)
        if machine.device.startswith("cuda") or (machine.device == "auto" and on_gpu):
            # A work item sees only the GPU that Ray gives it, so a number as in cuda:1 does not
            # apply.
            gpus, capacity, self._device = 1, on_gpu, machine.device.partition(":")[0]
        else:  # Ray does not hide the GPUs from a work item that has reserved none.
            gpus, capacity = 0, sum(node.get("CPU", 0) // cpus for node in nodes)
            self._device = "cpu" if machine.device == "auto" else machine.device
        needs = {"num_cpus": cpus, "num_gpus": gpus}
        if not capacity:
            self.close()
            raise InputError(f"The Ray cluster has no room for a work item that needs {needs}.")
        self.size = size or int(capacity)
        # A work item is a pure function, so Ray may run it again when its worker or its node is
        # lost. Without max_calls=0, each work item on a GPU would start a new process and import
        # PyTorch.
        self._work = self._ray.remote(max_retries=MAX_ATTEMPTS, max_calls=0, **needs)(_work)

    async def run(self, item: WorkItem[T]) -> T:
        name = item.setup.data_key, item.setup.code_file
        if name not in self._data:  # Ray keeps one copy on each node, which its workers share.
            worker_data = _without_folder(item.setup.load_data())
            for module in [m for n, m in sys.modules.items() if n.startswith(USER_MODULE_PREFIX)]:
                self._ray.cloudpickle.register_pickle_by_value(module)  # No node can import it.
            self._data[name] = self._ray.put(worker_data)
        try:
            answer = await self._work.remote(_pack(item, self._device), self._data[name])
        except self._ray.exceptions.RayError as error:
            raise FedloomError(
                f"A work item failed on the Ray cluster: {_last_line(error)}"
            ) from error
        result: T = pickle.loads(answer)
        return result

    def close(self) -> None:
        self._ray.shutdown()


def _connect(address: str) -> Any:
    """Connect to a Ray cluster, and return the module `ray`.

    With a bare HOST:PORT, Ray attaches to a node on this machine. With ray:// it goes through the
    Ray Client server, which has a port of its own.
    """
    scheme = CLIENT if address.startswith(CLIENT) else ""
    try:
        where = Address.parse(address.removeprefix(scheme), CLIENT_PORT if scheme else NODE_PORT)
    except InputError:
        raise InputError(f"ray_address is {address!r}. {WHICH_ADDRESS}") from None
    address = f"{scheme}{where}"
    try:  # Ray itself would go on trying for many minutes.
        socket.create_connection((where.host, where.port), timeout=5).close()
    except OSError as error:
        raise FedloomError(
            f"No Ray cluster answers at {address}. Start one with `ray start --head`."
        ) from error
    try:
        import ray
    except ImportError as error:
        raise InputError("ray_address needs the ray extra: pip install '.[ray]'.") from error
    try:
        ray.init(address=address, logging_level=logging.ERROR, log_to_driver=False)
    except Exception as error:
        advice = f" {WHICH_ADDRESS}" if type(error) is ConnectionError else ""
        raise FedloomError(
            f"Cannot use the Ray cluster at {address}: {_last_line(error).rstrip('.')}.{advice}"
        ) from error
    return ray


class _PortablePickler(TensorPickler):
    """A pickler for a cluster on another operating system, which cannot load this one's paths."""

    def reducer_override(self, value: object) -> Any:
        return (
            (Path, (value.as_posix(),))
            if isinstance(value, Path)
            else super().reducer_override(value)
        )


def _pack(item: Any, device: str) -> bytes:
    machine = item.setup.machine.model_copy(update={"device": device})
    file = io.BytesIO()
    _PortablePickler(file, pickle.HIGHEST_PROTOCOL).dump(
        replace(item, setup=replace(item.setup, machine=machine))
    )
    return file.getvalue()


def _without_folder(worker_data: WorkerData) -> WorkerData:
    """Remove the image folder's path, which no worker needs and another system may not unpickle."""
    if not isinstance(source := worker_data.source, ImageSource):
        return worker_data
    return replace(worker_data, source=replace(source, dataset=replace(source.dataset, root=None)))


def _work(item: bytes, worker_data: WorkerData) -> bytes:
    TensorPickler(file := io.BytesIO(), pickle.HIGHEST_PROTOCOL).dump(
        pickle.loads(item)(worker_data)
    )
    return file.getvalue()


def _last_line(error: Exception) -> str:
    return str(error).strip().rpartition("\n")[2] or type(error).__name__
