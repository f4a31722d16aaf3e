from .user_data import UserDataShard as ItemShard  # noqa  # shim
from .user_data import UserDataSource as ItemSource  # noqa  # shim
from .user_data import Collate as Collate  # noqa  # shim
