import secrets
import subprocess
import sys

import pytest

from tests.support.server import Process, program


@pytest.mark.soak
def test_answers_go_on_when_the_link_to_the_drafts_node_is_cut(tiny):
    program("ip")
    # Its own process ids too, so that everything in it ends with it.
    isolate = [program("unshare"), "--net", "--pid", "--fork", "--mount-proc", "--kill-child"]
    if subprocess.run([*isolate, "true"], capture_output=True).returncode:
        pytest.skip("making network namespaces needs root")
    cluster = {
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "1",
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": secrets.token_hex(),
    }
    # Ray then gives up a silent node in seconds, and not in a minute.
    cluster |= {"RAY_health_check_timeout_ms": "2000", "RAY_health_check_period_ms": "1000"}
    with Process(**cluster) as run:
        run.start(*isolate, sys.executable, "-m", "tests.deployments.two_nodes", tiny(), tiny(noise=0.1))
        assert run.process.wait(380) == 0
        assert "It answered throughout." in run.console
