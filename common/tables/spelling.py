from .cell_syntax import MISSING_MARKERS as MISSING  # noqa  # shim
from .cell_syntax import NUMBER_PATTERNS as NUMBER  # noqa  # shim
from .cell_syntax import implied_decimal_marks as marks_shown  # noqa  # shim
from .cell_syntax import is_number, is_word  # noqa  # shim
