"""Exporting a checkpoint as a SavedModel, a TFLite file or an ONNX file."""
