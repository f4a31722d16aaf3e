"""Jobs on a Ray cluster that is already running. Its nodes need fedloom, but not the data."""

import logging
import socket
from typing import Any, TypeVar

from ...common.errors import FedloomError, InputError
from ...common.invite import Address
from ...common.settings import Machine
from .jobs import Job, Material
from .pool import TRIES

T = TypeVar("T")


class RayPool:
    def __init__(self, address: str, size: int | None, machine: Machine) -> None:
        where = Address.parse(address.removeprefix("ray://"))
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
            raise FedloomError(
                f"Cannot use the Ray cluster at {address}: {_gist(error)}"
            ) from error

        self._ray, self._data = ray, dict[object, Any]()
        needs = {"num_cpus": machine.threads, "num_gpus": int(machine.device.startswith("cuda"))}
        # Not cluster_resources(), which is empty for a moment after a cluster has started.
        room = sum(
            min(node["Resources"].get(name[4:-1].upper(), 0) // n for name, n in needs.items() if n)
            for node in ray.nodes()
            if node["Alive"]
        )
        if not room:
            raise InputError(f"The Ray cluster has no room for a job that needs {needs}.")
        self.size = size or int(room)
        # A job is a pure function, so Ray may run it again when its worker or its node is lost.
        self._work = ray.remote(max_retries=TRIES, max_calls=0, **needs)(_work)

    async def run(self, job: Job[T]) -> T:
        name = job.setup.dataset, job.setup.parcel
        if name not in self._data:  # Ray keeps one copy on each node, which its workers share.
            self._data[name] = self._ray.put(job.setup.material())
        try:
            result: T = await self._work.remote(job, self._data[name])
        except self._ray.exceptions.RayError as error:
            raise FedloomError(f"A job failed on the Ray cluster: {_gist(error)}") from error
        return result

    def close(self) -> None:
        self._ray.shutdown()


def _work(job: Job[T], material: Material) -> T:
    return job(material)


def _gist(error: Exception) -> str:
    return str(error).strip().rpartition("\n")[2] or type(error).__name__
