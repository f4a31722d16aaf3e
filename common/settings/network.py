from . import AdvertiseSettings as Inviting  # noqa  # shim
