// What this process has done to the GPUs, in a file that counters.py reads.
#pragma once

namespace simgpu {

// A call that makes the host wait for a GPU, whether or not the GPU has work left.
void count_synchronization();
void count_context(int gpu);

}  // namespace simgpu
