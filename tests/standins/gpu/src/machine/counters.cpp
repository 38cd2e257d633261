#include "machine/counters.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <atomic>
#include <cstdint>
#include <string>

#include "machine/settings.h"

namespace simgpu {
namespace {

struct Counters {
  std::atomic<uint64_t> synchronizations;
  std::atomic<uint64_t> contexts;  // a bit for each GPU
};

Counters* map_counters() {
  const auto path = shared_folder() / ("counters-" + std::to_string(getpid()));
  const int file = open(path.c_str(), O_RDWR | O_CREAT | O_TRUNC | O_CLOEXEC, 0600);
  void* start = MAP_FAILED;
  if (ftruncate(file, sizeof(Counters)) == 0) {
    start = mmap(nullptr, sizeof(Counters), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
  }
  close(file);
  if (start == MAP_FAILED) return new Counters;  // a process may outlive its run's folder
  return static_cast<Counters*>(start);
}

Counters& counters() {
  static Counters* mapped = map_counters();
  return *mapped;
}

}  // namespace

void count_synchronization() { ++counters().synchronizations; }

void count_context(int gpu) { counters().contexts |= uint64_t{1} << gpu; }

}  // namespace simgpu
