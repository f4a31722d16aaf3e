"""What each mechanism promises. A part that carries one out names it as its `mechanism`."""

from collections.abc import Iterable
from dataclasses import dataclass


@dataclass(frozen=True)
class Mechanism:
    protects: str
    has_epsilon: bool = True
    update: str = ""  # what it does to an update before that leaves, which hides it from the server
    trusts: tuple[str, ...] = ()
    gaps: tuple[str, ...] = ()


CENTRAL = Mechanism(
    "All of one site's data, from whoever sees the models, by central differential privacy.",
    trusts=("The server, to draw the sites in secret and to add the noise.",),
    gaps=("Whoever watches the network learns who took part, which voids the gain from sampling.",),
)
LOCAL = Mechanism(
    "All of one site's data, from everyone, the server too, by local differential privacy.",
    update="clipped and noised as a whole",
)
RECORD = Mechanism(
    "Each single record, such as a row or an image, from everyone, the server too, by record "
    "differential privacy.",
    update="made of clipped gradients, with noise in each step",
    gaps=(
        "Each site's number of records is taken as public.",
        "A person with several records is protected less than epsilon says.",
        "What holds for a site's records as a whole, such as how common a disease is there.",
        "Whatever a site's own code works out from several records, such as a column's mean.",
    ),
)
MASKS = Mechanism(
    "Each site's update, from the server, which by secure aggregation learns only their sum.",
    has_epsilon=False,
    update="under masks",
    trusts=(
        "For the masks: the server to follow the protocol, and most sites not to side with it.",
    ),
    gaps=("Masks do not hide the sum, and a sum of few updates may tell much of each.",),
)


def mechanisms_of(parts: Iterable[object]) -> list[Mechanism]:
    return [found for part in parts if (found := getattr(part, "mechanism", None))]
