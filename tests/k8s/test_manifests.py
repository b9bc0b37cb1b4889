"""The manifests against a real API server, and every Serve config that the project ships."""

import json
import re
import secrets
import shlex
import subprocess
import sys
import tomllib

import httpx
import pytest
import ray
import yaml
from ray import serve
from ray.serve.schema import ServeDeploySchema

from app.config.vllm_arguments import parse_server_config
from app.main import build
from app.plan import plan
from deployments import placement
from engine.wire.sockets import PORTS
from tests.support import heads
from tests.support.manifests import (
    STORAGE,
    VARIANTS,
    groups_of,
    manifests,
    pod_resources,
    ray_service,
    serve_config,
)
from tests.support.models import downloaded, shared_data
from tests.support.server import ROOT, Client, Process, accepted, free_port, program, wait_for


def test_the_wires_ports_are_open_to_the_clusters_own_pods_alone():
    policy = yaml.safe_load((ROOT / "k8s" / "base" / "network-policy.yaml").read_text())["spec"]
    rules = [rule for rule in policy["ingress"] if rule["from"] == [{"podSelector": policy["podSelector"]}]]
    assert [{"port": PORTS[0], "endPort": PORTS[-1]}] in [rule.get("ports") for rule in rules]
    others = [port for rule in policy["ingress"] if rule not in rules for port in rule["ports"]]
    assert not any(port["port"] in PORTS or "endPort" in port for port in others)


@pytest.fixture(scope="module")
def kubectl():
    crds, token = shared_data("kuberay"), secrets.token_hex()
    store, peers, port = (free_port() for _ in range(3))
    with Process() as etcd, Process() as api:
        url, peer = f"http://127.0.0.1:{store}", f"http://127.0.0.1:{peers}"
        etcd.start(
            *(program("etcd"), "--listen-client-urls", url, "--advertise-client-urls", url),
            *(
                "--listen-peer-urls",
                peer,
                "--initial-advertise-peer-urls",
                peer,
                "--initial-cluster",
                f"default={peer}",
            ),
        )
        subprocess.run([program("openssl"), "genrsa", "-out", api.home / "key", "2048"], check=True)
        (api.home / "tokens").write_text(f"{token},admin,1,system:masters")
        api.start(
            *(program("kube-apiserver"), f"--etcd-servers={url}", "--cert-dir=.", "--token-auth-file=tokens"),
            *("--bind-address=127.0.0.1", f"--secure-port={port}", "--service-account-issuer=test"),
            *("--service-account-key-file=key", "--service-account-signing-key-file=key"),
            *("--advertise-address=127.0.0.1", "--endpoint-reconciler-type=none"),
        )

        def kubectl(*args, input=None):
            flags = [f"--server=https://127.0.0.1:{port}", f"--token={token}", "--insecure-skip-tls-verify"]
            command = [program("kubectl"), *flags, *map(str, args)]
            return subprocess.run(command, input=input, env=api.environment, capture_output=True, text=True)

        wait_for(lambda: kubectl("create", "namespace", "outrider").returncode == 0)
        assert kubectl("apply", "--server-side", "-f", crds).returncode == 0
        # kubectl's own wait fails on a definition that has no conditions yet.
        wait_for(lambda: kubectl("wait", "--for=condition=established", "crd", "--all").returncode == 0)
        yield kubectl


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_server_side_dry_run_passes(kubectl, variant):
    def dry_run(text):
        return kubectl("apply", "--dry-run=server", "-f", "-", input=text)

    result = dry_run(manifests(variant))
    assert (result.returncode, result.stdout.count("server dry run")) == (0, 3), result.stderr
    assert "unknown field" in dry_run(manifests(variant).replace("minReplicas", "leastReplicas")).stderr


@pytest.mark.parametrize("storage", STORAGE)
def test_each_kind_of_storage_passes_a_dry_run(kubectl, storage):
    result = kubectl("apply", "--dry-run=server", "-f", "-", input=manifests("gpu", storage))
    made = 2 if storage == "local" else 4
    assert (result.returncode, result.stdout.count("server dry run")) == (0, made), result.stderr


def test_the_documented_upgrade_stays_suspended_while_the_change_is_applied(kubectl):
    page = (ROOT / "docs" / "kubernetes.md").read_text()
    suspend, resume = (shlex.split(line) for line in re.findall(r"kubectl (.* patch rayservice .*)", page))

    def stored():
        spec = json.loads(kubectl("-n", "outrider", "get", "rayservice", "outrider", "-o", "json").stdout)[
            "spec"
        ]
        return spec.get("suspend"), groups_of(spec)[0]["template"]["spec"]["containers"][0]["image"]

    try:
        kubectl("apply", "-f", "-", input=manifests("gpu", "local"))
        kubectl(*suspend)
        kubectl("apply", "-f", "-", input=manifests("gpu", "local").replace("outrider:gpu", "outrider:next"))
        assert stored() == (True, "outrider:next")
        kubectl(*resume)
        assert stored() == (False, "outrider:next")
    finally:
        kubectl("-n", "outrider", "delete", "rayservice", "outrider")


@pytest.mark.parametrize(("variant", "storage"), [("cpu", None), ("gpu", None), ("gpu", "local")])
def test_the_pods_meet_the_restricted_security_standard(kubectl, variant, storage):
    """A RayService's pod templates are otherwise checked only for their types."""
    kubectl("label", "namespace", "outrider", "pod-security.kubernetes.io/enforce=restricted")
    kubectl("create", "serviceaccount", "default", "--namespace", "outrider")
    for group in groups_of(ray_service(variant, storage)):
        pod = group["template"] | {
            "apiVersion": "v1",
            "kind": "Pod",
            "metadata": group["template"]["metadata"] | {"name": "ray", "namespace": "outrider"},
        }
        result = kubectl("create", "--dry-run=server", "-f", "-", input=json.dumps(pod))
        assert result.returncode == 0, result.stderr
        assert pod["spec"]["containers"][0]["image"] == f"outrider:{variant}"


def test_rays_version_agrees_across_image_manifest_and_package():
    image = re.search("ARG RAY_VERSION=(.*)", (ROOT / "k8s" / "Dockerfile").read_text())[1]
    assert (
        f"ray[serve]=={image}"
        in tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    )
    assert {ray_service(variant)["rayClusterConfig"]["rayVersion"] for variant in VARIANTS} == {
        image,
        ray.__version__,
    }


@pytest.mark.parametrize("variant", VARIANTS)
def test_the_placement_fits_the_worker_groups(variant):
    config = parse_server_config(serve_config(variant)["applications"][0]["args"])
    groups = {
        group["groupName"]: group for group in ray_service(variant)["rayClusterConfig"]["workerGroupSpecs"]
    }
    draft, scaling = config.speculative_config[0], config.autoscaling_config

    def per_pod(hardware, group):
        has = pod_resources(groups[group])
        return min(has.get(name, 0) // amount for name, amount in placement.bundle(hardware).items())

    assert ("GPU" in placement.bundle(config), "GPU" in placement.bundle(draft)) == (variant == "gpu",) * 2
    assert per_pod(config, "draft") == per_pod(draft, "target") == 0
    assert per_pod(config, "target") == config.tensor_parallel_size  # a replica's ranks share one pod
    assert [groups["target"][key] for key in ("minReplicas", "maxReplicas")] == [
        scaling["min_replicas"],
        scaling["max_replicas"],
    ]
    assert per_pod(draft, "draft") * groups["draft"]["minReplicas"] >= draft.num_workers
    assert per_pod(draft, "draft") * groups["draft"]["maxReplicas"] >= 2 * draft.num_workers


FILES = [ROOT / "config.yaml", *sorted((ROOT / "configs").iterdir())]


@pytest.mark.parametrize("source", [*VARIANTS, *FILES], ids=lambda source: getattr(source, "name", source))
def test_every_config_parses_and_builds(tiny, tmp_path, monkeypatch, source):
    """Tiny models stand in for the named ones, most of which are too large or gated."""
    config = serve_config(source) if source in VARIANTS else yaml.safe_load(source.read_text())
    (application,) = ServeDeploySchema.model_validate(config).applications
    assert (application.import_path, config["http_options"]["host"] == "127.0.0.1") == (
        "app.main:build",
        source in FILES,
    )
    args = parse_server_config(application.args).model_dump(mode="json", exclude_unset=True)
    model = tiny(**heads.TARGET, num_key_value_heads=4, max_position_embeddings=131072)
    args["model"] = heads.with_mtp(model, tmp_path / "target")
    for proposer in (each for each in args["speculative_config"] if "model" in each):
        make = getattr(heads, proposer["method"], None)
        proposer["model"] = make(tmp_path / "head") if make else args["model"]
    monkeypatch.setattr(plan, "check_version", lambda: None)  # vLLM is in a venv of its own
    assert isinstance(build(args), serve.Application)


_DEPLOY = """
import json, sys, time, ray
from deployments.serve_internals import ServeDeploySchema, deploy
ray.init("local", resources=json.loads(sys.argv[1]), include_dashboard=False)
deploy(ServeDeploySchema.model_validate_json(sys.argv[2]))
time.sleep(600)
"""


@pytest.mark.soak
def test_the_cpu_variant_deploys():
    """As it is, with its real models, but on loopback, and on one node that has both groups' resources."""
    config, port = serve_config("cpu"), free_port()
    args = config["applications"][0]["args"]
    for model in (args["model"], args["speculative_config"][0]["model"]):
        downloaded(model)
    config["http_options"] |= {"host": "127.0.0.1", "port": port}
    groups = map(pod_resources, ray_service("cpu")["rayClusterConfig"]["workerGroupSpecs"])
    resources = {name: group[name] for group in groups for name in ("target", "draft") if name in group}
    server = Client()
    server.http = httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=200, trust_env=False)
    with Process().start(sys.executable, "-c", _DEPLOY, json.dumps(resources), json.dumps(config)):
        wait_for(server.healthy, 300)
        chat = [{"role": "user", "content": "What is the capital of France?"}]
        response = server.ask(chat, max_tokens=12, speculation={"num_speculative_tokens": 4})
    assert "Paris" in response["choices"][0]["message"]["content"]
    assert accepted(response) > 0
