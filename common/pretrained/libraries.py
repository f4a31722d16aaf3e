from .library_models import quiet_transformers as quiet  # noqa  # shim
from .library_models import torchvision_options as torchvision_options  # noqa  # shim
from .library_models import build_library_model as native  # noqa  # shim
