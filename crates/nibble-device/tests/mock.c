// Stands in for libcuda and libnvrtc, as far as finding GPUs goes. Variables named MOCK_* give the answers.
#include <stdlib.h>
#include <string.h>

static int answer(const char* name) { return atoi(getenv(name)); }

static int give(int* to, int value) {
  *to = value;
  return 0;
}

int cuInit(unsigned flags) { return answer("MOCK_INIT"); }
int cuDriverGetVersion(int* version) { return give(version, answer("MOCK_DRIVER")); }
int cuDeviceGetCount(int* count) { return give(count, answer("MOCK_GPUS")); }
int cuDeviceGet(int* device, int ordinal) { return give(device, ordinal); }
int cuDeviceGetName(char* name, int size, int device) { return !strcpy(name, "Mock"); }
int cuDeviceGetPCIBusId(char* id, int size, int device) { return !strcpy(id, "0000:3B:00.0"); }

int cuDeviceTotalMem_v2(size_t* bytes, int device) {
  *bytes = 1 << 30;
  return 0;
}

// Any GPU but the first is sm_80.
int cuDeviceGetAttribute(int* value, int attribute, int device) {
  const int major = 75, arch = device ? 80 : answer("MOCK_ARCH");
  return give(value, attribute == major ? arch / 10 : arch % 10);
}

int cuGetErrorString(int error, const char** text) {
  *text = "mock failure";
  return 0;
}

int nvrtcVersion(int* major, int* minor) { return give(major, NVRTC_MAJOR) + give(minor, 1); }
int nvrtcGetNumSupportedArchs(int* count) { return give(count, 2); }
int nvrtcGetSupportedArchs(int* archs) { return give(archs, 80) + give(archs + 1, 90); }

// Looked up, but never called.
int nvrtcGetErrorString, nvrtcCreateProgram, nvrtcCompileProgram, nvrtcDestroyProgram;
int nvrtcGetProgramLogSize, nvrtcGetProgramLog, nvrtcGetCUBINSize, nvrtcGetCUBIN;
