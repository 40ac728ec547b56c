"""stable-baselines3's PPO on CartPole and SAC on Pendulum, as its documentation runs them.

python agents.py ppo|sac STEPS [SEED]
"""

import sys
import time

from stable_baselines3 import PPO, SAC
from stable_baselines3.common.evaluation import evaluate_policy

AGENTS = {"ppo": (PPO, "CartPole-v1"), "sac": (SAC, "Pendulum-v1")}


def main(name, steps, seed=0):
    algorithm, environment = AGENTS[name]
    agent = algorithm("MlpPolicy", environment, seed=int(seed), device="cpu")
    began = time.perf_counter()
    agent.learn(int(steps))
    seconds = time.perf_counter() - began
    reward, _ = evaluate_policy(agent, agent.get_env(), 10)
    print(f"RESULT steps_per_s={agent.num_timesteps / seconds:.1f} reward={reward:.1f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
