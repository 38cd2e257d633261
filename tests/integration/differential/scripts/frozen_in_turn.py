from job import network, replica, train

net = network()
net[0].requires_grad_(False)
train(*replica(net), 3)
net.requires_grad_(True)
net[2].requires_grad_(False)
train(*replica(net))
