"""What every rank has: the runtime, its hooks, stages, pauses, cells and collectives."""
