"""From documents and a budget to a trained model folder."""
