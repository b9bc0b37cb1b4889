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
    plan = (_take_over(config) if ray.is_initialized() else None) or plan_to_start(config)
    if not ray.is_initialized():
        return plan
    blueprint = _with_cache(plan)
    if not config.wait_for_nodes:
        blueprint = share_gpus(blueprint, chosen_fraction(config))
        placement.check_fit(blueprint.wishes(options for options, _ in blueprint.drafts))
    return replace(plan, blueprint=blueprint)


def _with_cache(plan: Plan) -> Blueprint:
    """The plan was made for this machine, which need not be where the target runs."""
    config, blueprint = plan.config, plan.blueprint
    if "GPU" in placement.bundle(blueprint.hardware):
        return plan.sizing.on_gpus(blueprint)
    nodes = [node for node in ray.nodes() if node["Alive"]]
    hosts = [
        node
        for node in nodes
        if all(name in node["Resources"] for name in placement.bundle(blueprint.hardware))
    ]
    here = ray.get_runtime_context().get_node_id()
    if [node["NodeID"] for node in hosts] == [here] and not config.wait_for_nodes:
        return plan.sizing.on_this_machine(blueprint)
    # Where nodes are still to come, each replica is taken to get its own.
    coming = config.wait_for_nodes or not hosts
    return plan.sizing.on_nodes(blueprint, 1 if coming else math.ceil(blueprint.num_replicas / len(hosts)))


def hand_over(plan: Plan) -> None:
    """Spares Serve's builder, which is another process, from importing transformers and planning again."""
    internals.Store("plans")[_key(plan.config)] = pickle.dumps(plan)


def _take_over(config: ServerConfig) -> Plan | None:
    # It is used once, since by a later deployment the files may have changed.
    if not (stored := internals.Store("plans").pop(_key(config), None)):
        return None
    plan: Plan = pickle.loads(stored)
    return plan


def _key(config: ServerConfig) -> str:
    return hashlib.sha256(config.model_dump_json().encode()).hexdigest()
