import torch.distributed as dist
from job import adam, device, network, train, world

model = dist.fsdp.fully_shard(
    network(), mesh=dist.device_mesh.init_device_mesh(device.type, (world,))
)
optimizer = adam(model)
for _ in range(2):
    train(model, optimizer, 2)
    model.cpu().to(device)  # which swaps the contents of each DTensor
