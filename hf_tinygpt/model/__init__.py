"""The decoder. Its files ship beside every saved model, so they import only torch, transformers and each other."""
