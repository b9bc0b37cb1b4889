"""Fits a config's plan to the cluster, before any worker starts."""

import hashlib
import math
import pickle
from dataclasses import replace

import ray

from app.config.server import ServerConfig
from app.plan.plan import DeploymentPlan, plan_to_start
from deployments import internals, placement
from deployments.gpu_sharing import sets_gpu_fraction, share_gpus
from deployments.resolved import ResolvedConfig


def resolve(config: ServerConfig) -> DeploymentPlan:
    if not ray.is_initialized():
        return plan_to_start(config)
    # The backend may depend on the device, and this process may not see the GPUs that the cluster has.
    plan, on_gpu = _pop_stored_plan(config), "GPU" in placement.bundle(config)
    if not plan or plan.chosen_for_gpu not in (None, on_gpu):
        plan = plan_to_start(config, on_gpu)
        plan.announce()
    resolved = _with_cache(plan)
    if not config.wait_for_nodes:
        resolved = share_gpus(resolved, sets_gpu_fraction(config))
        placement.check_fit(resolved.demands(options for options, _ in resolved.drafts))
    return replace(plan, resolved=resolved)


def _with_cache(plan: DeploymentPlan) -> ResolvedConfig:
    """Sizes the KV cache again for the target's nodes, since the plan was made for this machine."""
    config, resolved = plan.config, plan.resolved
    needed = placement.bundle(resolved.hardware)
    if "GPU" in needed:
        return plan.sizing.on_gpus(resolved)
    hosts = [node for node in ray.nodes() if node["Alive"] and needed.keys() <= node["Resources"].keys()]
    here = ray.get_runtime_context().get_node_id()
    if [node["NodeID"] for node in hosts] == [here] and not config.wait_for_nodes:
        return plan.sizing.on_this_machine(resolved)
    # If nodes have yet to join, each replica is assumed to get a node of its own.
    coming = config.wait_for_nodes or not hosts
    return plan.sizing.on_nodes(resolved, 1 if coming else math.ceil(resolved.num_replicas / len(hosts)))


def store_plan(plan: DeploymentPlan) -> None:
    """Stores the plan for Serve's builder process, which then need not import transformers and plan again."""
    internals.ClusterStore("plans")[_key(plan.config)] = pickle.dumps(plan)


def _pop_stored_plan(config: ServerConfig) -> DeploymentPlan | None:
    # A stored plan is used only once, since the model's files may change before a later deployment.
    if not (stored := internals.ClusterStore("plans").pop(_key(config), None)):
        return None
    plan: DeploymentPlan = pickle.loads(stored)
    return plan


def _key(config: ServerConfig) -> str:
    return hashlib.sha256(config.model_dump_json().encode()).hexdigest()
