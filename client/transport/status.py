"""Asking a server how it is, without joining."""

from grpc_health.v1 import health_pb2, health_pb2_grpc

from ...common import wire
from ...common.messages import Snapshot
from ...common.settings import AccessSettings, ServerAddressSettings
from ...proto import federation_pb2 as pb
from ...proto.federation_pb2_grpc import FederationStub
from .dial import CONNECT_SECONDS, connect, read_invite


async def fetch_snapshot(target: ServerAddressSettings, access: AccessSettings) -> Snapshot:
    async with connect(read_invite(target, access), access.insecure) as connection:
        stub = FederationStub(connection.channel)  # type: ignore[no-untyped-call]
        snapshot: pb.Snapshot = await stub.Status(
            pb.StatusRequest(), metadata=connection.metadata, timeout=CONNECT_SECONDS
        )
    return wire.from_proto(Snapshot, snapshot)


async def fetch_health(target: ServerAddressSettings, access: AccessSettings) -> str:
    async with connect(read_invite(target, access), access.insecure) as connection:
        stub = health_pb2_grpc.HealthStub(connection.channel)
        reply = await stub.Check(health_pb2.HealthCheckRequest(), timeout=CONNECT_SECONDS)
    return str(health_pb2.HealthCheckResponse.ServingStatus.Name(reply.status))
