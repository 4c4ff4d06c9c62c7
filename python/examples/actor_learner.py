"""Learn a bandit: actors play with the newest policy, and the learner trains on their episodes.

python actor_learner.py
"""

import tempfile
from pathlib import Path

import torch
from torch import nn

import tensorlend as tl
import tensorlend.torch as tlt
import tensorlend.torch.multiprocessing as mp

ARMS, ACTORS, STEPS, BATCH = 4, 3, 150, 64


def make_policy() -> nn.Module:
    return nn.Linear(ARMS, ARMS)


@torch.no_grad()
def act(topic: Path, episodes: mp.Queue, seed: int) -> None:
    """Play for ever. An arm pays if it is the one that the observation shows."""
    torch.manual_seed(seed)
    torch.set_num_threads(1)
    with torch.device("meta"):
        policy = make_policy()
    weights = tl.Subscriber(topic)
    tlt.assign(policy, weights.recv())
    while True:
        if weights.poll():
            tlt.assign(policy, weights.recv())  # No copy, and the last version is released.
        shown = torch.randint(ARMS, (BATCH,))
        observations = nn.functional.one_hot(shown, ARMS).float()
        actions = torch.distributions.Categorical(logits=policy(observations)).sample()
        episodes.put((observations, actions, (actions == shown).float()))


def learn(topic: Path) -> None:
    context = mp.get_context("spawn")
    episodes = context.Queue(ACTORS)
    actors = [context.Process(target=act, args=(topic, episodes, n)) for n in range(ACTORS)]
    policy = make_policy()
    optimizer = torch.optim.Adam(policy.parameters(), lr=0.1)
    with tl.Publisher(topic) as weights:
        for actor in actors:
            actor.daemon = True
            actor.start()
        for step in range(STEPS + 1):
            weights.publish(policy.state_dict())  # One snapshot for all the actors.
            observations, actions, rewards = episodes.get()
            chosen = policy(observations).log_softmax(1).gather(1, actions[:, None])[:, 0]
            optimizer.zero_grad()
            (-(rewards - rewards.mean()) * chosen).mean().backward()
            optimizer.step()
            if step % 50 == 0:
                print(f"step {step}: reward {rewards.mean():.2f}")


if __name__ == "__main__":
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as folder:
        learn(Path(folder, "weights"))
