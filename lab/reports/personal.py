from ..inference.load import personal_weights as weights_of_client  # noqa  # shim
