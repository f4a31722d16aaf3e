from .dp_sgd import DPSGDTrainer as RecordTrainer  # noqa  # shim
