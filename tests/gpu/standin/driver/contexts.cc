// Initialization, devices, their primary contexts, and each thread's stack of contexts.
#include <pthread.h>

#include "machine.h"

namespace {

const int MAX_DEPTH = 64;

CUctx_st primary_contexts[MAX_DEVICES] = {{0}, {1}};
int device_count;
bool is_initialized, is_forked;
thread_local CUcontext context_stack[MAX_DEPTH];
thread_local int depth;

const int forks_are_watched = pthread_atfork(
    [] { machine_lock.lock(); },
    [] { machine_lock.unlock(); },
    [] {
        is_forked = is_initialized;
        machine_lock.unlock();
    });

int count_visible_devices() {
    const char* list = getenv("CUDA_VISIBLE_DEVICES");
    if (!list) return MAX_DEVICES;
    if (!isdigit(*list)) return 0;
    return strchr(list, ',') ? MAX_DEVICES : 1;
}

CUcontext primary_context(CUdevice device) {
    if (device < 0 || device >= device_count) refuse(CUDA_ERROR_INVALID_DEVICE);
    return &primary_contexts[device];
}

void push(CUcontext context) {
    bool is_known = context >= primary_contexts && context < primary_contexts + MAX_DEVICES;
    if (!is_known) misuse(CUDA_ERROR_INVALID_CONTEXT, "an invalid context");
    if (depth == MAX_DEPTH) misuse(CUDA_ERROR_OUT_OF_MEMORY, "contexts are pushed and not popped");
    context_stack[depth++] = context;
}

}  // namespace

void require_init() {
    if (!is_initialized || is_forked) refuse(CUDA_ERROR_NOT_INITIALIZED);
}

CUcontext current_context() {
    if (!depth) misuse(CUDA_ERROR_INVALID_CONTEXT, "no context is current");
    CUcontext context = context_stack[depth - 1];
    if (!context->retains) misuse(CUDA_ERROR_CONTEXT_IS_DESTROYED, "the context was released");
    return context;
}

CUresult cuInit(unsigned flags) {
    return call(__func__, Needs::NOTHING, [&] {
        if (flags) misuse(CUDA_ERROR_INVALID_VALUE, "flags");
        if (is_initialized) return require_init();
        device_count = count_visible_devices();
        if (!device_count) refuse(CUDA_ERROR_NO_DEVICE);
        is_initialized = true;
    });
}

CUresult cuDriverGetVersion(int* version) {
    return call(__func__, Needs::NOTHING, [&] { *version = settings.driver_version; });
}

// NVIDIA's own libraries ask for the driver's private functions. NVRTC does without them.
CUresult cuGetExportTable(const void**, const CUuuid*) { return CUDA_ERROR_NOT_SUPPORTED; }

CUresult cuDeviceGetCount(int* count) {
    return call(__func__, Needs::INIT, [&] { *count = device_count; });
}

CUresult cuDeviceGet(CUdevice* device, int ordinal) {
    return call(__func__, Needs::INIT, [&] { *device = primary_context(ordinal)->device; });
}

CUresult cuDeviceGetName(char* name, int capacity, CUdevice device) {
    return call(__func__, Needs::INIT, [&] {
        primary_context(device);
        snprintf(name, capacity, "the stand-in");
    });
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice device) {
    return call(__func__, Needs::INIT, [&] {
        primary_context(device);
        switch (attribute) {
            case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR: *value = 9; break;
            case CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_X: *value = INT32_MAX; break;
            case CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_BLOCK: *value = 1024; break;
            case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT: *value = 132; break;
            case CU_DEVICE_ATTRIBUTE_CAN_MAP_HOST_MEMORY:
            case CU_DEVICE_ATTRIBUTE_CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM:
            case CU_DEVICE_ATTRIBUTE_HOST_REGISTER_SUPPORTED:
            case CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED:
            case CU_DEVICE_ATTRIBUTE_UNIFIED_ADDRESSING: *value = 1; break;
            default: *value = 0;
        }
    });
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
    return call(__func__, Needs::INIT, [&] {
        *context = primary_context(device);
        if (!(*context)->retains++) counter("contexts on " + std::to_string(device))++;
    });
}

CUresult cuDevicePrimaryCtxRelease(CUdevice device) {
    return call(__func__, Needs::INIT, [&] {
        CUcontext context = primary_context(device);
        if (!context->retains) misuse(CUDA_ERROR_INVALID_CONTEXT, "the context is not retained");
        context->retains--;
    });
}

CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned* flags, int* is_active) {
    return call(__func__, Needs::INIT, [&] {
        *is_active = primary_context(device)->retains > 0;
        *flags = 0;
    });
}

CUresult cuCtxGetCurrent(CUcontext* context) {
    return call(__func__, Needs::INIT, [&] {
        *context = depth ? context_stack[depth - 1] : nullptr;
    });
}

CUresult cuCtxGetDevice(CUdevice* device) {
    return call(__func__, Needs::INIT, [&] {
        // This is a fair way to ask whether there is a context.
        if (!depth) refuse(CUDA_ERROR_INVALID_CONTEXT);
        *device = current_context()->device;
    });
}

// It replaces the top of the stack, and null pops it.
CUresult cuCtxSetCurrent(CUcontext context) {
    return call(__func__, Needs::INIT, [&] {
        depth = std::max(0, depth - 1);
        if (context) push(context);
    });
}

CUresult cuCtxPushCurrent(CUcontext context) {
    return call(__func__, Needs::INIT, [&] { push(context); });
}

CUresult cuCtxPopCurrent(CUcontext* context) {
    return call(__func__, Needs::INIT, [&] {
        if (!depth) misuse(CUDA_ERROR_INVALID_CONTEXT, "no context is current");
        depth--;
        if (context) *context = context_stack[depth];
    });
}

CUresult cuCtxSynchronize() {
    return call(__func__, Needs::CONTEXT, [&] {
        require_no_capture(current_context());
        counter("waits")++;
        wait_for(all_work(current_context()));
    });
}
