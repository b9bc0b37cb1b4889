"""What KubeRay, Ray and the clouds ask of the pods, which no API server checks."""

import pytest
from ray._private import ray_constants
from ray.dashboard.http_server_agent import PUBLIC_EXACT_PATHS
from ray.serve._private import constants as serve_constants

from app.ingress import DRAIN_SECONDS
from app.launch.serve_config import PROXY_CALLBACK, PROXY_CHECKS
from app.main import _LAST_WORDS_SECONDS
from tests.support.manifests import STORAGE, VARIANTS, by_kind, groups_of, pods, ray_service, serve_config

each_variant = pytest.mark.parametrize("variant", VARIANTS)


def environment(pod):
    return {each["name"]: each.get("value") for each in pod["containers"][0]["env"]}


def volume_at(pod, path):
    (name,) = (each["name"] for each in pod["containers"][0]["volumeMounts"] if each["mountPath"] == path)
    return next(each for each in pod["volumes"] if each["name"] == name)


@each_variant
def test_the_operator_can_read_the_workers_resources(variant):
    """It refuses both fields at once, and gives Ray no GPUs if it cannot parse those in rayStartParams."""
    for group in groups_of(ray_service(variant))[1:]:
        assert list(group["resources"]) == [group["groupName"]]
        assert not group["rayStartParams"].keys() & {"resources", "num-cpus", "num-gpus", "memory"}


@each_variant
def test_only_pods_with_a_gpu_tolerate_the_taints_of_gpu_nodes(variant):
    for pod in pods(variant):
        on_gpu = "nvidia.com/gpu" in pod["containers"][0]["resources"]["limits"]
        tolerated = {each["key"] for each in pod.get("tolerations", [])}
        assert tolerated == ({"nvidia.com/gpu", "sku"} if on_gpu else set())


@each_variant
def test_the_proxy_is_set_up_as_on_a_cluster_of_our_own(variant):
    wanted = PROXY_CHECKS | {PROXY_CALLBACK: "app.http.proxy:middleware"}
    assert all(hasattr(serve_constants, name.removeprefix("RAY_SERVE_")) for name in PROXY_CHECKS)
    for pod in pods(variant):
        assert wanted.items() <= environment(pod).items()


@each_variant
def test_a_deleted_pod_outlives_the_drain(variant):
    setting = "RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S"
    assert hasattr(ray_constants, setting)
    for pod in pods(variant):
        lasts = float(environment(pod)[setting])
        assert DRAIN_SECONDS + _LAST_WORDS_SECONDS < lasts <= pod["terminationGracePeriodSeconds"] - 10
        # With a command of our own, Ray might not be the process that gets the signal.
        assert not pod["containers"][0].keys() & {"command", "args"}


@each_variant
def test_node_autoscalers_leave_the_pods_alone(variant):
    for group in groups_of(ray_service(variant)):
        assert group["template"]["metadata"]["annotations"] == {
            "cluster-autoscaler.kubernetes.io/safe-to-evict": "false",
            "karpenter.sh/do-not-disrupt": "true",
        }


@each_variant
def test_the_probes_need_no_token_and_keep_workers_out_of_the_service(variant):
    head, *workers = containers = [pod["containers"][0] for pod in pods(variant)]
    for container in containers:
        probe = container["livenessProbe"]["httpGet"]
        assert probe["path"] in PUBLIC_EXACT_PATHS
        assert probe["port"] == ray_constants.DEFAULT_DASHBOARD_AGENT_LISTEN_PORT
    assert head["readinessProbe"]["httpGet"] == {"path": "/api/gcs_healthz", "port": 8265}
    assert not any("readinessProbe" in worker for worker in workers)


@each_variant
def test_the_operator_reaches_the_ports_that_it_finds_by_name(variant):
    ports = {each["name"]: each["containerPort"] for each in pods(variant)[0]["containers"][0]["ports"]}
    assert ports["serve"] == serve_config(variant)["http_options"]["port"]
    labels = {"app.kubernetes.io/component": "kuberay-operator"}
    operator = {"namespaceSelector": {}, "podSelector": {"matchLabels": labels}}
    (rule,) = (
        each for each in by_kind(variant)["NetworkPolicy"]["spec"]["ingress"] if operator in each["from"]
    )
    assert {each["port"] for each in rule["ports"]} == {ports["dashboard"], ports["serve"]}
    assert ray_service(variant)["rayClusterConfig"]["authOptions"] == {
        "mode": "token",
        "secretName": "outrider",
    }


@each_variant
def test_shared_memory_is_memory_and_services_set_no_variables(variant):
    for pod in pods(variant):
        assert volume_at(pod, "/dev/shm")["emptyDir"] == {"medium": "Memory"}
        assert pod["enableServiceLinks"] is False


@pytest.mark.parametrize("storage", STORAGE)
@each_variant
def test_the_pods_user_can_write_the_model_cache(variant, storage):
    made = by_kind(variant, storage)
    for pod in pods(variant, storage):
        user, group = (str(pod["securityContext"][key]) for key in ("runAsUser", "fsGroup"))
        assert environment(pod)["HF_HUB_CACHE"].startswith("/models/")
        volume = volume_at(pod, "/models")
        if storage == "local":
            assert volume["emptyDir"] == {}
            assert "PersistentVolumeClaim" not in made
            continue
        claim, kind = made["PersistentVolumeClaim"], made["StorageClass"]
        assert volume["persistentVolumeClaim"]["claimName"] == claim["metadata"]["name"]
        assert claim["spec"]["storageClassName"] == kind["metadata"]["name"]
        modes, parameters = claim["spec"]["accessModes"], kind["parameters"]
        assert modes[0] == "ReadWriteMany"  # the kubelet mounts in the first mode
        if storage == "gke":  # the kubelet's two conditions for applying fsGroup
            assert "ReadWriteOnce" in modes and parameters["csi.storage.k8s.io/fstype"]
        elif storage == "eks":
            assert (parameters["uid"], parameters["gid"]) == (user, group)
        else:
            assert {f"uid={user}", f"gid={group}", "mfsymlinks"} <= set(kind["mountOptions"])
