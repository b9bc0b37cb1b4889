"""The model runner that the target and draft models share."""
