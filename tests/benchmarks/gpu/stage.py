"""The process of one stage, in which neither Ray nor vLLM can be imported."""

import os
import sys

# At the top, since the processes that a stage spawns run this module first.
sys.modules.update(ray=None, vllm=None)


def main(stage, scale, expression):
    if stage == "tests":
        import pytest

        os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"  # whichever the machine happens to have
        quiet = ["-p", "no:cacheprovider", "--disable-warnings", "--tb=short", "--durations=3"]
        sys.exit(pytest.main(["tests/engine/cuda", "-v", "-k", expression, *quiet]))
    from tests.benchmarks.gpu.scales import SCALES

    if stage == "overview":
        from tests.benchmarks.gpu.overview import report
    elif stage == "passes":
        from tests.benchmarks.gpu.passes import report
    elif stage == "published":
        from tests.benchmarks.gpu.passes import report_published as report
    elif stage == "quantised":
        from tests.benchmarks.gpu.passes import report_quantised as report
    else:
        from tests.benchmarks.gpu.rounds import report
    report(SCALES[scale])


if __name__ == "__main__":
    main(*sys.argv[1:])
