"""The OpenMP settings of a process that runs a model. They must be set before torch is imported."""

# After a pass, OpenMP's threads would spin on the cores that the other model now needs.
THREAD_ENVIRONMENT = {"GOMP_SPINCOUNT": "2000", "KMP_BLOCKTIME": "0"}
