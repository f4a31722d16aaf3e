from .builtin import all_cnn as all_cnn  # noqa  # shim
from .builtin import all_cnn_wide as all_cnn_wide  # noqa  # shim
from .builtin import cosine_filters as cosine_filters  # noqa  # shim
