from .feature_encoding import MAX_STANDARDIZED as FARTHEST  # noqa  # shim
from .feature_encoding import UNKNOWN_CATEGORY as UNKNOWN  # noqa  # shim
from .feature_encoding import EncodedValues as Values  # noqa  # shim
from .feature_encoding import distribution_warnings as oddities  # noqa  # shim
from .feature_encoding import encode_columns as encode  # noqa  # shim
from .feature_encoding import expand_features as features  # noqa  # shim
from .feature_encoding import read_texts as texts_in  # noqa  # shim
