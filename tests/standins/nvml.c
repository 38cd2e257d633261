/* A stand-in for libnvidia-ml.so.1, and for the calls that we make to libcuda.so.1.
 * Every call looks its answer up in the file that NVML_STANDIN names, so a test can change the
 * machine while it is being read. A line is "KEY CODE VALUE...", and CODE is the call's result. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { OK = 0, NOT_SUPPORTED = 3, INSUFFICIENT_SIZE = 7, HANG = -1, CRASH = -2 };
enum { MACHINE = -1 };

typedef unsigned long long bytes;
typedef struct { bytes total, free, used; } memory_v1;
typedef struct { unsigned version; bytes total, reserved, free, used; } memory_v2;
typedef struct { unsigned pid; bytes used; unsigned gpu_instance, compute_instance; } process;

static __thread char line[4096];
static __thread char *value;

/* A handle is a GPU's index plus one, so that it is never null. */
static long index_of(void *handle) { return (long)handle - 1; }

static int look_up(long gpu, const char *field) {
    const char *path = getenv("NVML_STANDIN");
    FILE *file = path ? fopen(path, "r") : NULL;
    char key[64];
    int length = snprintf(key, sizeof key, "%ld.%s ", gpu, field), code = NOT_SUPPORTED;
    while (file && fgets(line, sizeof line, file)) {
        if (strncmp(line, key, length) == 0) {
            line[strcspn(line, "\n")] = 0;
            code = strtol(line + length, &value, 10);
            value += strspn(value, " ");
            break;
        }
    }
    if (file) fclose(file);
    while (code == HANG) pause();
    if (code == CRASH) abort();
    return code;
}

static bytes next_number(void) { return strtoull(value, &value, 10); }

static int number(long gpu, const char *field, unsigned *out) {
    int code = look_up(gpu, field);
    if (code == OK) *out = next_number();
    return code;
}

static int text(long gpu, const char *field, char *out, unsigned size) {
    int code = look_up(gpu, field);
    if (code == OK) snprintf(out, size, "%s", value);
    return code;
}

int cuInit(unsigned flags) { return look_up(MACHINE, "cuda_init"); }
int cuDriverGetVersion(unsigned *out) { return number(MACHINE, "cuda", out); }

int nvmlInit(void) { return look_up(MACHINE, "init"); }
int nvmlInit_v2(void) { return nvmlInit(); }
int nvmlInitWithFlags(unsigned flags) { return nvmlInit(); }
int nvmlShutdown(void) { return OK; }
const char *nvmlErrorString(int code) { return "Unknown Error"; }

int nvmlSystemGetDriverVersion(char *out, unsigned size) { return text(MACHINE, "driver", out, size); }
int nvmlSystemGetCudaDriverVersion(unsigned *out) { return number(MACHINE, "cuda", out); }
int nvmlDeviceGetCount_v2(unsigned *out) { return number(MACHINE, "count", out); }
int nvmlDeviceGetName(void *gpu, char *out, unsigned size) { return text(index_of(gpu), "name", out, size); }
int nvmlDeviceGetUUID(void *gpu, char *out, unsigned size) { return text(index_of(gpu), "uuid", out, size); }
int nvmlDeviceGetComputeMode(void *gpu, unsigned *out) { return number(index_of(gpu), "mode", out); }
int nvmlDeviceGetUtilizationRates(void *gpu, unsigned *out) { return number(index_of(gpu), "utilisation", out); }

int nvmlDeviceGetCurrentClocksThrottleReasons(void *gpu, unsigned long long *out) {
    int code = look_up(index_of(gpu), "throttled");
    if (code == OK) *out = next_number();
    return code;
}

int nvmlDeviceGetHandleByIndex_v2(unsigned index, void **out) {
    *out = (void *)(index + 1L);
    return look_up(index, "handle");
}

int nvmlDeviceGetCudaComputeCapability(void *gpu, unsigned *major, unsigned *minor) {
    int code = number(index_of(gpu), "capability", major);
    if (code == OK) *minor = next_number();
    return code;
}

int nvmlDeviceGetMemoryInfo(void *gpu, memory_v1 *out) {
    int code = look_up(index_of(gpu), "memory");
    if (code != OK) return code;
    out->total = next_number();
    out->used = next_number();
    out->free = out->total - out->used;
    return OK;
}

int nvmlDeviceGetMemoryInfo_v2(void *gpu, memory_v2 *out) {
    memory_v1 memory;
    int code = nvmlDeviceGetMemoryInfo(gpu, &memory);
    if (code == OK) *out = (memory_v2){out->version, memory.total, 0, memory.free, memory.used};
    return code;
}

int nvmlDeviceGetComputeRunningProcesses_v3(void *gpu, unsigned *count, process *out) {
    unsigned room = *count;
    int code = number(index_of(gpu), "processes", count);
    if (code != OK) return code;
    if (*count > room) return INSUFFICIENT_SIZE;
    for (unsigned i = 0; i < *count; i++) {
        out[i].pid = next_number();
        out[i].used = next_number();
    }
    return OK;
}
