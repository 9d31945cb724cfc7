"""Older checkpoint state under today's fixed keys. Format 1 named each value by its attribute."""

from typing import TYPE_CHECKING, Any

from rlhf.core.state import State, capture, restore

if TYPE_CHECKING:
    from rlhf.trainers.base import Trainer

_RENAMED = {
    "leash": "kl_penalty",
    "weights": "optimizer",
    "buffer": "replay_buffer",
    "own": "user",
    "waits": "has_copy",
    "var": "variance",
    "policy_weights": "policy_optimizer",
    "critic_weights": "critic_optimizer",
    "value_weights": "critic_optimizer",
}


def upgrade_parts(stored: State, batch_size: int) -> State:
    """`batch_size` is the rows in a step. A part that is missing or unknown stays so, and is then refused."""
    parts = {_name(name): _decoded(part) for name, part in stored.items() if part is not None}
    parts |= parts.pop("watch", {})
    for index, function in parts.pop("reward functions", {}).items():
        recent = function["recent"]
        parts[f"reward_function/{index}"] = {"recent_failures": list(recent), "window": recent.maxlen}
    if "alarms" in parts:
        parts["alarms"]["recent"] = list(parts["alarms"]["recent"])
    if "trust_region" in parts.get("objective", {}):
        parts["trust_region"] = {"coefficient": parts.pop("objective")["trust_region"]["coefficient"]}
    for old, new in (("observations", "observation_moments"), ("rewards", "reward_moments")):
        if old in parts:
            parts[new] = parts.pop(old)["seen"]
    if "episodes" in parts:
        parts["episodes"] = _episodes(restore(None, stored["episodes"][1]))
    elif "progress" in parts:
        steps = parts["progress"]["steps_before"] + parts["progress"]["steps_done"]
        is_reward_run = "best" in stored
        parts["data"] = {"batches": steps} if is_reward_run else {"rows": steps * batch_size}
    return parts


def with_loss_scale(parts: State, trainer: "Trainer") -> State:
    """Only a run in fp16 has one, and `precision: auto` may resume on other hardware than it began on."""
    if scale := trainer.parts().get("loss_scale"):
        return {"loss_scale": scale.stateful.state_dict()} | parts
    return {name: part for name, part in parts.items() if name != "loss_scale"}


def _name(attribute: str) -> str:
    return _RENAMED.get(attribute, attribute.lstrip("_"))


def _decoded(saved: Any) -> Any:
    """Each of our objects becomes a dict. A user's stays as it was captured."""
    kind, contents = saved if isinstance(saved, tuple) else (None, None)
    if kind == "object":
        return {_name(name): item if name == "own" else _decoded(item) for name, item in contents.items()}
    if kind == "dict":
        return {key: _decoded(item) for key, item in contents}
    if kind == "state_dict":
        return _decoded(contents)
    return contents if kind in ("array", "number") else restore(None, saved)


def _episodes(saved: State) -> State:
    """Format 1 listed Gymnasium's layers, and then our objects, each known by an attribute."""
    ours = {"_acting": "environments", "_so_far": "returns", "_noise": "noise"}
    layers, parts = [], {}
    for attributes, random in saved["states"]:
        if names := [part for attribute, part in ours.items() if attribute in attributes]:
            parts[names[0]] = {
                "returns" if name == "_so_far" else _name(name): _decoded(capture(array))
                for name, array in attributes.items()
            }
        else:
            layers.append((attributes, random))
    return {"processes": saved["processes"], "gymnasium": capture(layers), "parts": parts}
