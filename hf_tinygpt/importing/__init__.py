"""Other people's decoders as TinyGPT models: open a checkpoint, find its structure, settle the switches."""
