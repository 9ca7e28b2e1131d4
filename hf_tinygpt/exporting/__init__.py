"""Models that run without this package: a stock Transformers class, GGUF or ONNX, each checked once written."""
