"""Models that run without this package: a stock class, GGUF, ONNX or a web page, each checked once written."""
