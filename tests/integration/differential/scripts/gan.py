from job import (
    batch,
    device,
    replica,
    train,
)
from torch import nn

generator, generator_optimizer = replica()
critic, critic_optimizer = replica(nn.Linear(4, 1).to(device))
for _ in range(6):
    critic.requires_grad_(True)
    train(critic, critic_optimizer, 2, lambda critic: critic(generator(batch()).detach()).mean())
    critic.requires_grad_(False)
    train(generator, generator_optimizer, 1, lambda model: -critic.module(model(batch())).mean())
