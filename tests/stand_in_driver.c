/* A stand-in for libcuda.so.1 and libnvidia-ml.so.1. It tests envkit's judging, never a kernel. */
#include <stdlib.h>
#include <string.h>

static int setting(const char *name) { return getenv(name) ? atoi(getenv(name)) : 0; }

int cuInit(unsigned flags) { if (setting("STAND_IN_CRASH")) abort(); return setting("STAND_IN_CUDA_STATUS"); }
int cuDriverGetVersion(int *version) { *version = setting("STAND_IN_CUDA"); return 0; }
int cuDeviceGetCount(int *count) { *count = 2; return 0; }
int cuDeviceGetName(char *name, int size, int device) { strcpy(name, "Stand-in GPU"); return 0; }
int cuDeviceGetAttribute(int *value, int attribute, int device) {
    *value = attribute == 75 ? setting("STAND_IN_SM") / 10 : setting("STAND_IN_SM") % 10;
    return 0;
}

int nvmlInitWithFlags(unsigned flags) { return setting("STAND_IN_NVML_STATUS"); }
int nvmlSystemGetDriverVersion(char *version, unsigned size) { strcpy(version, getenv("STAND_IN_DRIVER")); return 0; }
