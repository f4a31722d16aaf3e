"""Prediction, test data and ONNX export for each kind of data. The Task classes call these."""
