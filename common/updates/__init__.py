"""An update on its way: its layout, its checks, and the transforms and codecs that it passes."""
