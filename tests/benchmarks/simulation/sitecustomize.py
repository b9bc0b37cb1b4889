"""Python runs this in every process that has this folder on its path. Models are then simulated."""

import importlib.machinery
import sys


class _Simulating(importlib.machinery.PathFinder):
    """Waits for the loading module, so that processes without a model never import torch."""

    @classmethod
    def find_spec(cls, name, path=None, target=None):
        if name != "engine.native.loading":
            return None
        spec = super().find_spec(name, path, target)
        execute = spec.loader.exec_module

        def simulate(module):
            from tests.benchmarks.simulation.device import SimulatedDecoder

            execute(module)
            module.load_decoder = module.load_target = SimulatedDecoder

        spec.loader.exec_module = simulate
        return spec


sys.meta_path.insert(0, _Simulating)
