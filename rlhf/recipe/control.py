"""The keys of `task: control`. Each family of algorithms has its own recipe class."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from rlhf.core.presets import GROUP_ESTIMATORS, ON_TOKENS, OnPolicySettings, PresetSettings
from rlhf.core.settings import OptimizerSettings, Settings
from rlhf.recipe.schema import Recipe

HeadName = Literal["categorical", "gaussian", "squashed-gaussian", "tanh", "linear"]
Activation = Literal["relu", "tanh"]
Widths = Annotated[list[Annotated[int, Field(ge=1, le=8192)]], Field(max_length=16)]


class NetworkSettings(Settings):
    """The keys under `network`."""

    hidden: Widths = Field([64, 64])
    """The widths of the policy's hidden layers. With `[]` it is linear."""
    critic_hidden: Widths | None = None
    """The same for a separate critic. The default is `hidden`, or `[64, 64]` beside a linear policy."""
    activation: Literal["auto", Activation] = "auto"
    """`auto` is `tanh` for on-policy algorithms, and `relu` for the rest."""
    head: Literal["auto", HeadName] = "auto"
    """The form of the action. `auto` picks by the algorithm and the action space."""
    initial_std: float = Field(0.5, gt=0)
    """A Gaussian head's initial standard deviation, in half-ranges of the action."""

    @property
    def critic_widths(self) -> list[int]:
        return (self.hidden or [64, 64]) if self.critic_hidden is None else self.critic_hidden


class NormaliseSettings(Settings):
    """The keys under `normalise`."""

    observations: bool | None = None
    """Standardise observations by their running mean and variance. The default is on, if on-policy."""
    rewards: bool | None = None
    """Divide rewards by the discounted return's running root mean square. The default is on, if on-policy."""


class ControlOptimizerSettings(OptimizerSettings):
    """The keys under `optimizer`, in control."""

    lr: float = Field(1e-3, ge=0)
    """The policy's peak learning rate."""
    warmup_steps: int = Field(0, ge=0)
    """Environment steps over which the rate rises to its peak."""
    critic_lr: float | None = Field(None, ge=0)
    """The critic's peak learning rate. The default is three times `lr`, so that it keeps up."""

    @property
    def critic_peak_lr(self) -> float:
        return 3 * self.lr if self.critic_lr is None else self.critic_lr


def _from_tokens(name: str, **changes: Any) -> dict[str, Any]:
    shared = {key: value for key, value in ON_TOKENS[name].items() if key in OnPolicySettings.model_fields}
    return shared | {"critic": "separate", "entropy_bonus": 0.0, "rollout_steps": 32} | changes


class EnvAlgorithmSettings(OnPolicySettings):
    """The keys under `algorithm` for REINFORCE, A2C and PPO, in control."""

    PRESETS = {  # noqa: RUF012
        "reinforce": _from_tokens("reinforce"),
        "a2c": _from_tokens("a2c", critic="shared", entropy_bonus=0.01, rollout_steps=16, whiten=False),
        "ppo-clip": _from_tokens("ppo-clip", epochs=5, minibatches=2),
        "ppo-penalty": _from_tokens("ppo-penalty", epochs=5, minibatches=2),
    }

    name: Literal["reinforce", "a2c", "ppo-clip", "ppo-penalty"] = "ppo-clip"
    """The preset."""
    rollout_steps: int = Field(ge=1, le=100_000)
    """Steps of each environment in a rollout. `monte-carlo` takes one whole episode from each instead."""
    critic: Literal["shared", "separate"]
    """A value head on the policy's hidden layers, or a separate network."""
    gamma: float = Field(0.99, ge=0, le=1)
    """The discount γ."""
    gae_lambda: float = Field(0.95, ge=0, le=1)
    """GAE's λ: 0 is one-step TD, and 1 is Monte Carlo."""
    baseline: Literal["none", "mean", "learned"] = "learned"
    """What `monte-carlo` subtracts from a return: nothing, the mean of the other episodes, or V(s)."""
    value_weight: float = Field(0.5, ge=0)
    """The weight of the critic's loss."""
    entropy_bonus: float = Field(ge=0)
    """The weight of a bonus for the policy's entropy."""

    @model_validator(mode="after")
    def _suits_an_environment(self) -> Self:
        if self.advantage in GROUP_ESTIMATORS:
            raise ValueError(f"{self.advantage} compares a prompt's completions: use gae or monte-carlo")
        if self.aggregate == "constant":
            raise ValueError("aggregate: constant needs a completion's length limit. Use tokens or sequences")
        return self


class ExplorationSettings(Settings):
    """The keys under `algorithm.exploration`."""

    noise: Literal["gaussian", "ornstein-uhlenbeck"] = "gaussian"
    """What a deterministic policy adds to its action in training."""
    std: float = Field(0.1, ge=0)
    """The noise's stationary standard deviation, in half-ranges of the action."""
    correlation_steps: float = Field(100, gt=0)
    """Ornstein-Uhlenbeck noise forgets its past by a factor of e in this many steps."""


class TemperatureSettings(Settings):
    """The keys under `algorithm.temperature`."""

    mode: Literal["learned", "fixed", "annealed"] = "learned"
    """SAC's α is tuned toward `target_entropy`, fixed, or annealed linearly to `final` over the run."""
    initial: float = Field(0.2, gt=0)
    """Where α starts."""
    final: float = Field(0.0, ge=0)
    """Where an annealed α ends."""
    target_entropy: float | None = None
    """In nats, for actions scaled to ±1. The default is minus the action's size."""


class ReplaySettings(PresetSettings):
    """The keys under `algorithm` that all algorithms with a replay buffer share."""

    name: str
    gamma: float = Field(0.99, ge=0, le=1)
    """The discount γ."""
    rollout_steps: int = Field(1, ge=1, le=100_000)
    """Steps of each environment between rounds of updates."""
    updates_per_step: float = Field(1.0, gt=0, le=1000)
    """Updates for each environment step."""
    batch_size: int = Field(128, ge=1, le=1_000_000)
    """Transitions in an update."""
    buffer_size: int = Field(1_000_000, ge=1, le=100_000_000)
    """The newest transitions that are kept."""
    random_steps: int = Field(1000, ge=0)
    """The warm-up: environment steps with uniform random actions, and no updates."""
    exploration: ExplorationSettings = ExplorationSettings()

    @property
    def stochastic(self) -> bool:
        return self.name == "sac"


class OffPolicySettings(ReplaySettings):
    """The keys under `algorithm` for DDPG, TD3 and SAC."""

    PRESETS = {  # noqa: RUF012
        "ddpg": {"twin_critics": False, "policy_delay": 1, "target_noise": 0.0},
        "td3": {"twin_critics": True, "policy_delay": 2, "target_noise": 0.2},
        "sac": {"twin_critics": True, "policy_delay": 1, "target_noise": 0.0},
    }

    name: Literal["ddpg", "td3", "sac"] = "td3"
    """The preset."""
    twin_critics: bool
    """Train two critics, and take the lower for each target."""
    policy_delay: int = Field(ge=1)
    """Critic updates for each update of the policy and the targets."""
    target_noise: float = Field(ge=0)
    """The standard deviation of target policy smoothing, in half-ranges of the action. 0 turns it off."""
    target_noise_clip: float = Field(0.5, ge=0)
    """That noise's limit."""
    tau: float = Field(0.005, gt=0, le=1)
    """The share of the way that each Polyak update moves a target network."""
    temperature: TemperatureSettings = TemperatureSettings()


class CompatibleSettings(ReplaySettings):
    """The keys under `algorithm` for compatible DPG."""

    # In old transitions a − μ(s) depends on s, and through that V's errors would leak into w.
    PRESETS = {"compatible-dpg": {"buffer_size": 128, "updates_per_step": 0.1, "random_steps": 0}}  # noqa: RUF012

    name: Literal["compatible-dpg"] = "compatible-dpg"
    """The preset."""
    actor_step: Literal["plain", "natural"] = "plain"
    """θ += lr·∇θμ ∇θμᵀ w, or θ += lr·w."""
    w_rate: float = Field(0.1, gt=0, le=1)
    """The share of the best-fitting step along its TD gradient that w takes in each update."""


class ControlRecipe(Recipe):
    """The keys that all control recipes share."""

    task: Literal["control"]
    """Train a small policy on a Gymnasium environment."""
    env: str
    """A Gymnasium id. `file.py:ID` or `module:ID` first imports the code that registers it."""
    env_args: dict[str, Any] = Field(default_factory=dict)
    """Keyword arguments for the environment."""
    max_episode_steps: int | None = Field(None, ge=1)
    """The time limit. The default is the environment's or, if it has none, 10,000."""
    envs: int = Field(1, ge=1, le=4096)
    """Copies of the environment, which step together."""
    steps: int = Field(100_000, ge=1)
    """Environment steps, over all copies."""
    eval_episodes: int = Field(100, ge=1, le=10_000)
    """Fresh episodes in an evaluation, played with the deterministic action."""
    threads: int = Field(1, ge=1, le=1024)
    """CPU threads. More than one helps only wide networks."""
    algorithm: EnvAlgorithmSettings | OffPolicySettings | CompatibleSettings
    network: NetworkSettings = NetworkSettings()
    normalise: NormaliseSettings = NormaliseSettings()
    optimizer: ControlOptimizerSettings = ControlOptimizerSettings()

    @model_validator(mode="after")
    def _is_not_sharded(self) -> Self:
        if self.sharding == "fsdp":
            raise ValueError("sharding: fsdp is for language models. Set it to auto")
        return self

    @property
    def activation(self) -> Activation:
        auto: Activation = "tanh" if isinstance(self, OnPolicyRecipe) else "relu"
        return auto if self.network.activation == "auto" else self.network.activation

    def normalises(self, what: Literal["observations", "rewards"]) -> bool:
        """A scale that keeps moving unsettles a critic that learns from old transitions."""
        wanted = getattr(self.normalise, what)
        return isinstance(self, OnPolicyRecipe) if wanted is None else wanted

    @property
    def title(self) -> str:
        return f"Training {self.algorithm.name} on {self.env.rpartition(':')[2]}"


class OnPolicyRecipe(ControlRecipe):
    """A recipe for REINFORCE, A2C or PPO."""

    envs: int = Field(32, ge=1, le=4096)
    """Copies of the environment, which step together."""
    algorithm: EnvAlgorithmSettings = EnvAlgorithmSettings.model_validate({})

    @model_validator(mode="after")
    def _mean_has_other_episodes(self) -> Self:
        if (self.algorithm.advantage, self.algorithm.baseline, self.envs) == ("monte-carlo", "mean", 1):
            raise ValueError("algorithm.baseline: mean needs a batch of episodes. Set envs to 2 or more")
        return self


class OffPolicyRecipe(ControlRecipe):
    """A recipe for DDPG, TD3 or SAC."""

    algorithm: OffPolicySettings


class CompatibleRecipe(ControlRecipe):
    """A recipe for compatible DPG."""

    algorithm: CompatibleSettings
