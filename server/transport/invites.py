from .authentication import InviteFile as Invites  # noqa  # shim
