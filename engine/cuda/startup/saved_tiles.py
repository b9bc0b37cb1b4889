"""Remembers in the user's cache that a model's kernels passed their checks on a device, and their tiles."""

import contextlib
import hashlib
import json
from collections.abc import Iterable
from pathlib import Path

import torch
import triton

from engine.cuda.tiles import Tile
from engine.host.folders import user_cache, write_whole

_VERSION = 1  # of the file's format


class SavedTiles:
    """One file for each device, model and version of the kernels, of Triton and of torch."""

    def __init__(self, device: torch.device, model: Iterable[object]) -> None:
        name = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
        digest = hashlib.sha256(repr((name, torch.__version__, triton.__version__, *model)).encode())
        for source in sorted(Path(__file__).parents[1].rglob("*.py")):
            digest.update(source.read_bytes())
        self._path = user_cache() / "tiles" / f"v{_VERSION}-{digest.hexdigest()[:32]}.json"

    def read(self) -> dict[tuple[str, int], Tile] | None:
        """Returns None if the file is missing or damaged."""
        try:
            entries = json.loads(self._path.read_bytes())
            return {(signature, rows): Tile(*map(int, tile)) for signature, rows, tile in entries}
        except (OSError, ValueError, TypeError):
            return None

    def write(self, tiles: dict[tuple[str, int], Tile]) -> None:
        text = json.dumps([[*key, tile] for key, tile in tiles.items()])
        with contextlib.suppress(OSError):  # With a read-only cache, every start checks and tunes.
            self._path.parent.mkdir(parents=True, exist_ok=True)
            write_whole(self._path, lambda path: path.write_text(text))
