from .image_batches import ImageSource as ImageSource  # noqa  # shim
from .image_batches import image_shard as ImageShard  # noqa  # shim
