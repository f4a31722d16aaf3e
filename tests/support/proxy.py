"""A proxy between a client and its server, which shows a test what the client sends."""

from concurrent.futures import ThreadPoolExecutor

import grpc

from fedloom.common import wire
from fedloom.proto import federation_pb2 as pb


class Proxy:
    """Passes a client's stream on to the server, and keeps what went each way."""

    def __init__(self, port):
        self.up, self.down = [], []
        channel = grpc.insecure_channel(f"127.0.0.1:{port}", wire.CHANNEL_OPTIONS)

        def join(messages, context):
            call = channel.stream_stream("/fedloom.Federation/Join")
            for message in call((self.up.append(m) or m for m in messages), wait_for_ready=True):
                self.down.append(pb.ServerMessage.FromString(message))
                yield message

        methods = {"Join": grpc.stream_stream_rpc_method_handler(join)}
        options = [("grpc.http2.min_ping_interval_without_data_ms", 2000)]
        self.server = grpc.server(ThreadPoolExecutor(4), options=options)
        handler = grpc.method_handlers_generic_handler("fedloom.Federation", methods)
        self.server.add_generic_rpc_handlers([handler])
        self.port = self.server.add_insecure_port("127.0.0.1:0")
        self.server.start()


def filled(message, prefix=""):
    """The fields that hold anything, by their paths."""
    for field, value in message.ListFields():
        if hasattr(value, "ListFields"):
            yield from filled(value, f"{prefix}{field.name}.")
        else:
            yield prefix + field.name, value
