"""Learn to balance CartPole by deep Q-learning. Kill it at any time and start it again.

python dqn.py --out runs/dqn

It needs `pip install gymnasium`. The environment and the replay buffer are plain objects, which
the Checkpointer saves by their attributes, so a restart goes on in mid-episode.
"""

import argparse
import copy
import random

import gymnasium as gym
import torch
import torch.nn.functional as F
from torch import nn

import tk_all as tk

DISCOUNT = 0.99


class ReplayBuffer:
    """The latest transitions, with a tensor for each field."""

    def __init__(self, capacity, observation_size):
        wide = capacity, observation_size
        self.columns = [torch.zeros(size) for size in (wide, capacity, capacity, wide, capacity)]
        self.capacity, self.added = capacity, 0

    def add(self, *transition):
        for column, value in zip(self.columns, transition, strict=True):
            column[self.added % self.capacity] = value
        self.added += 1

    def sample(self, count):
        rows = torch.randint(min(self.added, self.capacity), (count,))
        return [column[rows] for column in self.columns]


def temporal_difference(model, target, batch):
    before, action, reward, after, ended = batch
    with torch.no_grad():
        goal = reward + DISCOUNT * (1 - ended) * target(after).amax(1)
    return F.smooth_l1_loss(model(before).gather(1, action.long()[:, None])[:, 0], goal)


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--out", default="runs/dqn", help="the run's folder")
    parser.add_argument("--steps", type=int, default=20_000)
    parser.add_argument("--save-every", type=int, default=2000, metavar="STEPS")
    return parser.parse_args()


def main():
    args = parse_arguments()
    torch.set_num_threads(1)
    run = tk.Run(args.out, {"steps": args.steps})
    tk.seed_everything(0, deterministic=True)

    env = gym.make("CartPole-v1")
    inputs, actions = env.observation_space.shape[0], int(env.action_space.n)
    hidden = nn.Linear(inputs, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU()
    model = nn.Sequential(*hidden, nn.Linear(64, actions))
    target = copy.deepcopy(model)
    optimizer = tk.build_optimizer(model, {"name": "Adam", "lr": 1e-3})
    replay = ReplayBuffer(10_000, inputs)

    state = {"model": model, "target": target, "optimizer": optimizer, "run": run}
    # What one step hands to the next goes in `state` too. Reset before the restore, not after.
    state |= {"env": env, "replay": replay, "observation": env.reset(seed=0)[0], "score": 0.0}

    checkpoints = tk.Checkpointer(run.dir / "checkpoints", state, every_steps=args.save_every)
    with run, checkpoints:
        for step in range(checkpoints.restore() + 1, args.steps + 1):
            before = torch.tensor(state["observation"])
            if random.random() < max(0.05, 1 - 4 * step / args.steps):
                action = random.randrange(actions)
            else:
                action = int(model(before).argmax())
            after, reward, ended, timed_out, _ = env.step(action)
            replay.add(before, action, reward, torch.tensor(after), ended)
            state.update(observation=after, score=state["score"] + reward)
            if ended or timed_out:
                run.log(step, {"score": state["score"]})
                state.update(observation=env.reset()[0], score=0.0)

            if step > args.steps // 20 and step % 2 == 0:
                optimizer.zero_grad()
                temporal_difference(model, target, replay.sample(64)).backward()
                optimizer.step()
            if step % 100 == 0:
                target.load_state_dict(model.state_dict())
            checkpoints.maybe_save(step)


if __name__ == "__main__":
    main()
