"""What a model does on one text, and the web pages that show it."""
