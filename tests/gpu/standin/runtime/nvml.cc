// NVML, which torch asks for the number of devices, and for a report when a device is full.
extern "C" {

int nvmlInit() { return 0; }
int nvmlInit_v2() { return 0; }

int nvmlDeviceGetCount_v2(unsigned* count) {
    *count = 2;
    return 0;
}

int nvmlDeviceGetHandleByPciBusId_v2(const char*, void** device) {
    *device = nullptr;
    return 0;
}

int nvmlDeviceGetComputeRunningProcesses(void*, unsigned* count, void*) {
    *count = 0;
    return 0;
}

}  // extern "C"
