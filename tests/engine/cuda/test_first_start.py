"""The kernels' check and tuning at a first start, with planted faults."""

import pytest
import torch

pytest.importorskip("triton")

from engine.cache.batch import Span
from engine.cuda import forward_pass, pointwise, routing, tiles
from engine.cuda.choices import Kernel
from engine.cuda.decoder import GraphDecoder, TritonDecoder, cuda_decoder
from engine.cuda.matmul import linear
from engine.cuda.startup import first_start, products
from engine.cuda.startup.checks import ModelChecks
from engine.cuda.startup.comparison import CheckFailed, KernelFault
from engine.cuda.startup.first_start import check_and_tune
from engine.device.parallel import Shard
from engine.logs import logger
from engine.model.spec import Runtime
from engine.native.benchmark import dense_shape
from tests.engine.cuda.small_models import DENSE, DEVICE, HYBRID, LATENT, MIXTURE, ON_A_GPU, model_parts

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # from what padding rows hold

SMALL = dense_shape(1, 32, 32, 2, 1, 32)
SPANS = [Span([3, 1, 4], [0], 0, 3, num_logits=3)]


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(logger, "propagate", True)
    return tmp_path


@pytest.fixture
def only(monkeypatch):
    """only(*kernels) leaves out the other kernels' checks, for which the interpreter would need seconds."""

    def keep(*kernels):
        def fewer(*model):
            made = ModelChecks(*model)
            made.checks = {name: check for name, check in made.checks.items() if check.kernel in kernels}
            return made

        monkeypatch.setattr(first_start, "ModelChecks", fewer)

    return keep


def started(spec, quantization=None, dtype=torch.float32, shard=None):
    spec, weights, _, _ = made = model_parts(spec, 1, quantization, dtype)
    check_and_tune(spec, weights, shard or Shard(), 16)
    return cuda_decoder(*made, Runtime(max_num_batched_tokens=16, cuda_graphs=ON_A_GPU))


def spoil(monkeypatch, module, name, change):
    original = getattr(module, name)
    monkeypatch.setattr(module, name, lambda *args, **options: change(original(*args, **options), *args))


def crash(*args, **options):
    raise RuntimeError("planted")


@pytest.mark.parametrize(
    "spec",
    [MIXTURE, *[DENSE, HYBRID, LATENT] * ON_A_GPU],
    ids=lambda spec: "+".join(type(kind).__name__ for kind in spec.kinds[:2]),
)
def test_sound_kernels_pass_and_a_later_start_checks_nothing(spec, monkeypatch, cache):
    dtype = torch.bfloat16 if ON_A_GPU else torch.float32
    first = started(spec, dtype=dtype)
    assert isinstance(first, GraphDecoder) and first.kernel_faults == () and first.choices.tiles
    monkeypatch.setattr(first_start, "_failures", crash)
    assert started(spec, dtype=dtype).choices.tiles == first.choices.tiles
    (saved,) = cache.rglob("*.json")
    saved.write_text('[["cut short')
    with pytest.raises(RuntimeError, match="planted"):
        started(spec, dtype=dtype)


@pytest.mark.parametrize(
    ("kernel", "module", "name", "change", "reason"),
    [
        (Kernel.NORM, pointwise, "add_and_norm", lambda both, *_: (both[0], -both[1]), "differs from"),
        (Kernel.ACTIVATION, pointwise, "gate", crash, "cannot run"),
        (Kernel.ATTENTION, forward_pass, "attend", lambda y, *_: y * (1 + 1e-6 * len(y)), "other bits"),
        (Kernel.EXPERTS, routing, "combine", lambda y, *_: y * torch.nan, "differs from"),
        (Kernel.MATMUL, linear, "launch", crash, "cannot run"),
        (Kernel.QUANTISED_MATMUL, linear, "launch", crash, "cannot run"),
    ],
    ids=lambda value: value if isinstance(value, Kernel) else "",
)
def test_a_faulty_kernel_gives_way_to_torch(
    kernel, module, name, change, reason, only, monkeypatch, caplog, cache
):
    spec = MIXTURE if kernel == Kernel.EXPERTS else SMALL
    quantization = "Q4_0" if kernel in (Kernel.QUANTISED_MATMUL, Kernel.ACTIVATION) else None
    expected = TritonDecoder(*model_parts(spec, 1, quantization, torch.float32)).forward(SPANS)
    only(kernel)
    spoil(monkeypatch, module, name, change)
    decoder = started(spec, quantization)
    (sentence,) = decoder.kernel_faults
    assert sentence.startswith(f"The {kernel} kernel") and reason in sentence and sentence in caplog.text
    assert isinstance(decoder, GraphDecoder) == (kernel not in (Kernel.ATTENTION, Kernel.EXPERTS))
    torch.testing.assert_close(decoder.forward(SPANS), expected, atol=1e-3, rtol=0)
    assert not list(cache.rglob("*.json"))


def test_another_ranks_fault_counts_here_too(only):
    class BesideAFaultyRank(Shard):
        def maximum(self, values, device):
            return [
                max(own, KernelFault.WRONG * (kernel == Kernel.NORM))
                for kernel, own in zip(Kernel, values, strict=True)
            ]

    only()
    assert list(started(SMALL, shard=BesideAFaultyRank()).choices.faults) == [Kernel.NORM]


def test_the_fastest_tile_wins_unless_it_changes_the_bits_or_time_is_up(monkeypatch):
    spec, weights, _, shard = model_parts(SMALL, 1, dtype=torch.float16)
    product = ModelChecks(spec, weights, shard).products.popitem()[1]
    default, second, third, *_ = product.layers[0].tiles(16)
    seconds = {default: 3, second: 2, third: 1}
    monkeypatch.setattr(products, "_seconds", lambda work, device: seconds.get(work.args[-1], 4))
    assert product.fastest(16, float("inf")) == third
    assert product.fastest(16, 0) == default

    def nudge(y, layer, x, dtype, gate, tile):
        return y.nextafter(2 * y) if tile in spoiled else y

    spoiled = [third]
    spoil(monkeypatch, linear.TritonLinear, "multiply", nudge)
    assert product.fastest(16, float("inf")) == second
    spoiled += product.layers[0].tiles(512)
    with pytest.raises(CheckFailed, match="numbers differ"):
        product.check()


def test_a_tile_is_offered_only_if_it_fits_the_shared_memory(monkeypatch):
    monkeypatch.setattr(tiles, "_fitting", tiles._fitting.__wrapped__)  # without its cache
    for size, default_stages in ((227 << 10, 5), (99 << 10, 3)):
        monkeypatch.setattr(tiles, "shared_memory_bytes", lambda size=size: size)
        offered = tiles.tiles_for(512, torch.float16, 2)
        assert offered[0].stages == default_stages
        assert all(2 * tile.stages * tile.depth * (tile.rows + tile.columns) <= size for tile in offered)


def test_a_chosen_tile_is_launched(monkeypatch):
    head, launched = model_parts(SMALL, 1, dtype=torch.float16)[1].head, []
    monkeypatch.setattr(linear, "launch", lambda *_, **options: launched.append(options["COLUMNS"]))
    head.choices.tiles[head.signature, 16] = head.tiles(16)[0]._replace(columns=32)
    for rows in (1, 16, 17):
        head(torch.zeros(rows, head.inputs, dtype=head.dtype, device=DEVICE))
    assert launched == [32, 32, 64]
