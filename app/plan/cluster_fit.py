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
from deployments.target.probe import NoFreeGpuError, native_fault
from engine.errors import ConfigError
from engine.logs import logger


def resolve(config: ServerConfig) -> DeploymentPlan:
    if not ray.is_initialized():
        return plan_to_start(config)
    if not (plan := _pop_stored_plan(config)):
        (plan := probed(plan_to_start(config))).announce()
    resolved = _with_cache(plan)
    if not config.wait_for_nodes:
        resolved = share_gpus(resolved, sets_gpu_fraction(config))
        placement.check_fit(resolved.demands(options for options, _ in resolved.drafts))
    return replace(plan, resolved=resolved)


def probed(plan: DeploymentPlan) -> DeploymentPlan:
    """Tries the native backend on one of the cluster's GPUs, and plans for vLLM if that should be faster."""
    if not (plan.needs_probe and "GPU" in placement.bundle(plan.config)):
        return plan
    try:
        fault = native_fault(plan.resolved, plan.config.download_dir)
    except NoFreeGpuError:
        fault = "No GPU was free for trying the native backend's kernels." if plan.may_go_to_vllm else None
    if fault and plan.may_go_to_vllm:
        advice = "`backend: native` runs it all the same, with trees and the same text for a seed."
        try:
            return plan_to_start(plan.config, f"{fault} {advice}")
        except ConfigError as error:
            logger.warning("The backend stays native, since vLLM cannot take over. %s", error)
    elif fault:
        logger.warning("%s Expect vLLM to be faster.", fault)
    return plan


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
