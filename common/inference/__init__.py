"""Prediction, loading of test data and ONNX export for images, tables, texts and chats."""
