"""The decoder. Its files ship beside every saved model, so they need only what Transformers itself does."""
