"""Fits a config's plan to the cluster, before any worker starts."""

import hashlib
import math
import pickle
from dataclasses import replace

import ray

from app.config import ServerConfig
from app.plan import Plan, plan_to_start
from deployments import internals, placement
from deployments.blueprint import Blueprint
from deployments.sharing import chosen_fraction, share_gpus


def resolve(config: ServerConfig) -> Plan:
    plan = (_pop_stored_plan(config) if ray.is_initialized() else None) or plan_to_start(config)
    if not ray.is_initialized():
        return plan
    blueprint = _with_cache(plan)
    if not config.wait_for_nodes:
        blueprint = share_gpus(blueprint, chosen_fraction(config))
        placement.check_fit(blueprint.wishes(options for options, _ in blueprint.drafts))
    return replace(plan, blueprint=blueprint)


def _with_cache(plan: Plan) -> Blueprint:
    """Sizes the KV cache again for the target's nodes, since the plan was made for this machine."""
    config, blueprint = plan.config, plan.blueprint
    needed = placement.bundle(blueprint.hardware)
    if "GPU" in needed:
        return plan.sizing.on_gpus(blueprint)
    hosts = [node for node in ray.nodes() if node["Alive"] and needed.keys() <= node["Resources"].keys()]
    here = ray.get_runtime_context().get_node_id()
    if [node["NodeID"] for node in hosts] == [here] and not config.wait_for_nodes:
        return plan.sizing.on_this_machine(blueprint)
    # If nodes have yet to join, each replica is assumed to get a node of its own.
    coming = config.wait_for_nodes or not hosts
    return plan.sizing.on_nodes(blueprint, 1 if coming else math.ceil(blueprint.num_replicas / len(hosts)))


def hand_over(plan: Plan) -> None:
    """Stores the plan for Serve's builder process, which then need not import transformers and plan again."""
    internals.Store("plans")[_key(plan.config)] = pickle.dumps(plan)


def _pop_stored_plan(config: ServerConfig) -> Plan | None:
    # A stored plan is used only once, since the model's files may change before a later deployment.
    if not (stored := internals.Store("plans").pop(_key(config), None)):
        return None
    plan: Plan = pickle.loads(stored)
    return plan


def _key(config: ServerConfig) -> str:
    return hashlib.sha256(config.model_dump_json().encode()).hexdigest()
