from .image_folders import bit_depth_converter as scale_for  # noqa  # shim
from .image_folders import describe_classes as describe_classes  # noqa  # shim
from .image_folders import whole_folder_files as whole_copy  # noqa  # shim
from .image_folders import find_classes as classes_in  # noqa  # shim
from .image_folders import folder_dataset_spec as own_dataset  # noqa  # shim
