"""Which run a client takes part in. Its user agreed to the first that it met, and to no other."""

from ...common.errors import FedloomError
from ...proto import federation_pb2 as pb


class Loyalty:
    def __init__(self, stay: bool) -> None:
        """With `stay`, any run will do."""
        self._stay = stay
        self.run = ""  # the one that it takes part in, once it has met any
        self._privacy: pb.PrivacySettings | None = None

    def check(self, run: str, privacy: pb.PrivacySettings | None = None) -> None:
        """Raises FedloomError for another run, or for the same one with other protections."""
        self.run = (run or self.run) if self._stay else (self.run or run)
        self._privacy = privacy if self._privacy is None else self._privacy
        if not self._stay and (run not in ("", self.run) or privacy not in (None, self._privacy)):
            raise FedloomError(
                "Leaving: the server at this address now has another run than the one that this "
                "client joined, and its settings and privacy may differ. To join it, start the "
                "client again. With --stay, a client joins each new run."
            )
