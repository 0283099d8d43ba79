"""MuZero (Schrittwieser et al., 2020) with Gumbel search (Danihelka et al., 2022)."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import layer_norm

from alf_lite.algorithms.model_based.latent import Heads, LatentModelAlgorithm, ahead, cross_entropy, within_episode
from alf_lite.config.arguments import Count, NonNegative, Share, Size, configurable
from alf_lite.config.trainer_config import TrainerConfig
from alf_lite.context import is_warming_up
from alf_lite.data_structures import AlgStep, Experience, LossInfo, Probe, TimeStep
from alf_lite.errors import UserError
from alf_lite.nest import Nest
from alf_lite.networks.heads import ActionMasks, choices_of
from alf_lite.ops import distributions, returns, tensors
from alf_lite.ops.distributions import MASKED_LOGIT, is_allowed
from alf_lite.ops.losses import sequence_priorities
from alf_lite.schedules import value_of
from alf_lite.specs import require_one_choice

# The paper's c_visit and c_scale.
_VISIT_OFFSET, _VALUE_SCALE = 50.0, 0.1


class Node(NamedTuple):
    """What a model says of ``[B]`` states, and of the steps into them. A negative discount passes the turn."""

    latent: Tensor
    logits: Tensor
    value: Tensor
    reward: Any = ()
    discount: Any = ()


class SearchResult(NamedTuple):
    """The action that won, the improved policy's ``[B, A]`` logits, and that policy's value."""

    action: Tensor
    logits: Tensor
    value: Tensor


class GumbelSearch(nn.Module):
    """Sequential halving among at most ``considered`` actions at the root, and a deterministic choice below it."""

    schedule: Tensor

    def __init__(self, simulations: int, considered: int) -> None:
        super().__init__()
        schedule = [_halving(count, simulations) for count in range(considered + 1)]
        self.register_buffer("schedule", torch.tensor(schedule).T.float(), persistent=False)

    def forward(self, root: Node, expand: Callable[[Tensor, Tensor], Node], gumbel: Tensor) -> SearchResult:
        """``root.logits`` are masked, ``expand`` takes latents and actions, and ``gumbel`` is ``[B, A]`` noise."""
        tree, allowed = _Tree(root, len(self.schedule) + 1), is_allowed(root.logits.T)

        def best_at_root(improved: Tensor, visits: Tensor, wanted: Tensor) -> Tensor:
            return (gumbel.T + improved).masked_fill((visits != wanted) | ~allowed, -torch.inf).argmax(0)

        counts = allowed.sum(0).clamp(max=self.schedule.shape[1] - 1)
        for wanted in self.schedule.index_select(1, counts):
            improved, visits, _ = tree.improved(tree.size)
            choices = (improved.softmax(1) - visits / (1 + visits.sum(1, keepdim=True))).max(1).indices
            choices[0] = best_at_root(improved[0], visits[0], wanted)
            tree.grow(choices, expand)
        improved, visits, q = (each[0] for each in tree.improved(1))
        action = best_at_root(improved, visits, visits.amax(0))
        return SearchResult(action, improved.T, (improved.softmax(0) * q).sum(0))


class _Tree:
    def __init__(self, root: Node, capacity: int) -> None:
        batch, actions = root.logits.shape
        self.size, self._columns = 1, torch.arange(batch, device=root.value.device)
        self._latents = root.latent.new_zeros(capacity, *root.latent.shape)
        self._logits = root.logits.new_zeros(capacity, actions, batch)
        # A child of 0 is one that has not been expanded.
        self._children = torch.zeros_like(self._logits, dtype=torch.int64)
        # The visits and the summed returns are those of the step into each node.
        self._values, self._visits, self._returns = (root.value.new_zeros(capacity, batch) for _ in range(3))
        # For a node and each one on its path: 1, the discounted rewards since the step into that one, and the discount.
        self._paths = root.value.new_zeros(capacity, batch, 3, capacity)
        self._latents[0], self._logits[0], self._values[0] = root.latent, root.logits.T, root.value

    def improved(self, count: int) -> tuple[Tensor, Tensor, Tensor]:
        """For the first nodes, ``[count, A, B]``: ``logits + sigma(q)``, the visits, and the completed ``q``."""
        logits, places = self._logits[:count], self._children[:count].flatten(0, 1)
        visits, returns = (each.gather(0, places).view_as(logits) for each in (self._visits, self._returns))
        q, total = returns / visits.clamp(min=1), visits.sum(1, keepdim=True)
        prior = logits.masked_fill(visits == 0, MASKED_LOGIT).softmax(1)
        mixed = (self._values[:count, None] + total * (prior * q).sum(1, keepdim=True)) / (1 + total)
        q = torch.where(visits > 0, q, mixed)
        low, high = q.amin(1, keepdim=True), q.amax(1, keepdim=True)
        scale = _VALUE_SCALE * (_VISIT_OFFSET + visits.amax(1, keepdim=True)) / (high - low).clamp(min=1e-6)
        return logits + scale * (q - low), visits, q

    def grow(self, choices: Tensor, expand: Callable[[Tensor, Tensor], Node]) -> None:
        """Follow each node's ``[size, B]`` choice down from the root, add a leaf there, and back its value up."""
        new, columns = self.size, self._columns
        following = self._children[:new].gather(1, choices[:, None])[:, 0]
        following = torch.where(following > 0, following, torch.arange(new, device=choices.device)[:, None])
        for _ in range((new - 1).bit_length()):  # Each pass doubles the distance that an entry jumps.
            following = following.gather(0, following)
        parent = following[0]
        action = choices[parent, columns]
        leaf = expand(self._latents[parent, columns], action)
        self._children[parent, action, columns] = torch.full_like(parent, new)
        self._latents[new], self._logits[new], self._values[new] = leaf.latent, leaf.logits.T, leaf.value

        path = self._paths[parent, columns]
        path[:, ::2, new].fill_(1)
        on_path, earned, discount = path.unbind(1)
        earned, discount = earned + discount * leaf.reward[:, None], discount * leaf.discount[:, None]
        self._paths[new] = torch.stack([on_path, earned, discount], 1)
        self._visits += on_path.T
        self._returns += (earned + discount * leaf.value[:, None]).T
        self.size += 1


def _halving(count: int, simulations: int) -> list[int]:
    """For each simulation, how often the root's next action has been visited, when ``count`` actions take part."""
    if count < 2:
        return list(range(simulations))
    phases, visits, order = math.ceil(math.log2(count)), 0, list[int]()
    while len(order) < simulations:
        for _ in range(max(1, simulations // (phases * count))):
            order, visits = order + [visits] * count, visits + 1
        count = max(2, count // 2)
    return order[:simulations]


class MuZeroTargets(NamedTuple):
    """What a search found: the logits of its improved policy, and that policy's value."""

    logits: Tensor
    value: Tensor


@configurable
class MuZeroAlgorithm(LatentModelAlgorithm):
    """Searches a tree of latent states, and trains the model's policy and value towards what the search finds.

    The model also predicts each step's discount: 1, 0 where the episode terminates, or -1 where the turn passes to an
    opponent. Other arguments are ``LatentModelAlgorithm``'s.

    Args:
        observation_spec, action_spec: the nests of specs of one observation and of one action.
        num_simulations: the nodes that a search adds.
        num_considered_actions: the most actions that it tries at the root.
        n_step: a value's target is this many real rewards, and then the value that a search found.
        reanalyse_share: the share of each batch that is searched again, with the present model. The rest keeps the
            targets from when it was collected.
        uniform_share: this share of the prior at a search's root is spread evenly over the actions.
        value_weight, consistency_weight: of the value's loss, and of the squared distance between each predicted
            latent state and the encoder's (Ye et al., 2021).
    """

    general_conf = "muzero"
    models_opponent = True
    discounts: Tensor

    def __init__(
        self,
        observation_spec: Nest,
        action_spec: Nest,
        num_simulations: Size = 16,
        num_considered_actions: Size = 16,
        n_step: Count = 5,
        reanalyse_share: Share = 1.0,
        uniform_share: Share = 0.1,
        value_weight: NonNegative = 1.0,
        consistency_weight: NonNegative = 1.0,
        **kwargs: Any,
    ) -> None:
        super().__init__(observation_spec, action_spec, **kwargs)
        require_one_choice(action_spec, self.name, "TD-MPC2, SAC or PPO")
        self._lowest, self._choices = choices_of(action_spec)
        self._masks = ActionMasks(observation_spec, action_spec)
        size, hidden, bins = self.latent_size, self.hidden_layers, self.numbers.count
        self.dynamics = Heads(size + self._choices, hidden, [size, bins, 3], random=1)
        self.prediction = Heads(size, hidden, [self._choices, bins])
        self.tree_search = GumbelSearch(num_simulations, min(num_considered_actions, self._choices))
        self.register_buffer("discounts", torch.tensor([-1.0, 0.0, 1.0]), persistent=False)
        self._n_step, self._reanalyse_share, self.bootstrap_rows = n_step, reanalyse_share, self.horizon + n_step
        self.uniform_share = uniform_share
        self._weights = {"value": value_weight, "consistency": consistency_weight}

    def check_config(self, config: TrainerConfig) -> None:
        if self._reanalyse_share < 1 and (config.dataset or config.demonstrations):
            raise UserError(f"recorded episodes hold no search, so {self.name}.reanalyse_share must be 1.")

    def rollout_step(self, time_step: TimeStep, state: Nest) -> AlgStep:
        found = self.search(time_step.observation, len(time_step.step_type), 1.0)
        action = found.action
        if is_warming_up():
            action = self._masks.best(torch.rand_like(found.logits), time_step.observation)
        return AlgStep(action + self._lowest, state, MuZeroTargets(found.logits, found.value))

    def predict_step(self, time_step: TimeStep, state: Nest, epsilon_greedy: float) -> AlgStep:
        found = self.search(time_step.observation, len(time_step.step_type), epsilon_greedy)
        info = {"action_distribution": distributions.Categorical(found.logits, self._lowest), "value": found.value}
        return AlgStep(found.action + self._lowest, state, info)

    def probe_step(self, experience: Experience) -> Probe:
        """A search would be too dear, so this is its prior."""
        root = self._node(self.encode(experience.observation, experience.step_type.shape))
        logits = self._masks.masked(root.logits, experience.observation)
        return Probe(distributions.Categorical(logits, self._lowest), root.value, self.gamma)

    @torch.no_grad()
    def search(self, observation: Nest, size: int, noise_chance: float) -> SearchResult:
        """From a batch of that size. With Gumbel noise, its action is a sample of an improved policy."""
        root = self._node(self.encode(observation, (size,)))
        gumbel = torch.zeros_like(root.logits)
        if noise_chance:
            draws = torch.rand_like(gumbel).clamp(min=1e-20)
            gumbel = distributions.with_chance(noise_chance, -(-draws.log()).log(), gumbel)
        # A search moves the logits by about 5 at most, so it could never overturn a prior that had become certain.
        prior = (1 - self.uniform_share) * self._masks.masked(root.logits, observation).softmax(-1)
        logits = self._masks.masked((prior + self.uniform_share / self._choices).log().clamp(min=-100), observation)
        return self.tree_search(root._replace(logits=logits), self._expand, gumbel)

    def encode(self, observation: Nest, outer: Any) -> Tensor:
        return layer_norm(self.features(observation, outer), (self.latent_size,))

    def preprocess_experience(self, experience: Experience) -> Experience:
        """Reanalyse: the batch's first columns get new targets."""
        length, width = experience.valid.shape
        if not (count := round(self._reanalyse_share * width)):
            return experience
        observation = tensors.map_tensors(lambda leaf: leaf[:, :count].flatten(0, 1), experience.observation)
        pairs = zip(self.search(observation, length * count, 0.0)[1:], experience.rollout_info, strict=True)
        targets = (torch.cat([new.unflatten(0, (length, count)), old[:, count:]], 1) for new, old in pairs)
        return experience._replace(rollout_info=MuZeroTargets(*targets))

    def train_sequence(self, experience: Experience, state: Nest) -> dict[str, Tensor]:
        """Each loss along the model from each trained step: ``[H, T, B]``, or ``[H + 1, T, B]`` for a state's."""
        count, length = self.horizon, len(experience.valid) - self.bootstrap_rows
        reward, (found_logits, target) = returns.total_reward(experience.reward), experience.rollout_info
        if self._n_step:
            ends = experience.discount, experience.is_last()
            n_step = returns.n_step_returns(reward, *ends, value_of(self.gamma), self._n_step)
            target = n_step.reward + n_step.factor * target.gather(0, n_step.row)
        latents = self.encode(experience.observation, experience.valid.shape)
        policy, target = ahead((found_logits.softmax(-1), target), count + 1, length)
        following = reward[1:], experience.discount[1:], latents[1:].detach()
        action, reward, discount, next_latent = ahead((experience.action - self._lowest, *following), count, length)

        imagined, steps = [latents[:length]], []
        for taken in action:
            steps.append(self._step(imagined[-1], taken))
            imagined.append((steps[-1][0] + steps[-1][0].detach()) / 2)  # This halves the gradient through time.
        predicted, reward_logits, discount_logits = tensors.stack(steps)
        logits, value_logits = self.prediction(torch.stack(imagined))
        return {
            "policy": cross_entropy(logits, policy),
            "value": self.numbers.loss(value_logits, target),
            "reward": self.numbers.loss(reward_logits, reward),
            "discount": cross_entropy(discount_logits, (1 - (discount[..., None] - self.discounts).abs()).clamp(min=0)),
            "consistency": (predicted - next_latent).square().mean(-1),
        }

    def calc_loss(self, experience: Experience, train_info: dict[str, Tensor]) -> LossInfo:
        counts = within_episode(experience.is_last(), *train_info["policy"].shape[:2])
        means = {name: (counts[: len(each)] * each).mean(0) for name, each in train_info.items()}
        terms = {name: self._weights.get(name, 1.0) * each for name, each in means.items()}
        return LossInfo(sum(terms.values()), extra=terms, priority=sequence_priorities(experience, terms["value"]))

    def _step(self, latent: Tensor, action: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The next latent state, and the logits of the reward and of the discount."""
        one_hot = action[..., None] == torch.arange(self._choices, device=action.device)
        # The action gets the same norm as the latent state. With less, the model is slow to tell actions apart.
        change, reward, discount = self.dynamics(latent, one_hot * self.latent_size**0.5)
        return layer_norm(latent + change, (self.latent_size,)), reward, discount

    def _node(self, latent: Tensor) -> Node:
        logits, value = self.prediction(latent)
        return Node(latent, logits, self.numbers.number(value))

    def _expand(self, latent: Tensor, action: Tensor) -> Node:
        latent, reward, discount = self._step(latent, action)
        discount = value_of(self.gamma) * (discount.softmax(-1) @ self.discounts)
        return self._node(latent)._replace(reward=self.numbers.number(reward), discount=discount)
