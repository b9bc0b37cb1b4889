"""Each kind of sublayer in torch. These are the definitions, which the faster paths are tested against."""
