"""How a model grows trees, and keeps their keys and values from round to round."""
