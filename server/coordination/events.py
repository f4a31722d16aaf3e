from ...common.events import Event, Events  # noqa  # shim
