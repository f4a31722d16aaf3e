from .user_models import find_logits as scores_in  # noqa  # shim
from .user_models import find_loss as loss_in  # noqa  # shim
from .user_models import output_field as named  # noqa  # shim
