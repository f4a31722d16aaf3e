from ...server.monitoring.view import RunOutcome as Ending  # noqa  # shim
