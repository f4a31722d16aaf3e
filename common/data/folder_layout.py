from .image_folders import find_images as images_in  # noqa  # shim
