// The calls of CUDA's runtime that torch and CuPy make. Like the real one, it is a layer on the
// driver API that gives a thread a context when it needs one. The two share their error numbers.
#include <cuda.h>
#include <cuda_runtime_api.h>
#include <dlfcn.h>

#include <atomic>
#include <cstring>
#include <string>
#include <unordered_map>

extern "C" CUresult standin_launch_native(const char* name, CUstream stream);

namespace {

// The device of a thread that has no context.
thread_local int chosen_device;
thread_local cudaError_t last_error;
// Filled while libraries load.
auto& kernel_names = *new std::unordered_map<const void*, const char*>;

thread_local struct {
    dim3 grid, block;
    size_t shared_bytes;
    cudaStream_t stream;
} next_launch;

cudaError_t report(CUresult result) {
    if (result && result != CUDA_ERROR_NOT_READY) last_error = cudaError_t(result);
    return cudaError_t(result);
}

// Returns from the calling function if a call of the driver fails.
#define TRY(call) \
    if (cudaError_t error = report(CUresult(call))) return error

cudaError_t find_context(CUcontext* context) {
    if (cuCtxGetCurrent(context) == CUDA_SUCCESS) return cudaSuccess;
    TRY(cuInit(0));
    return report(cuCtxGetCurrent(context));
}

cudaError_t ensure_context() {
    CUcontext context;
    TRY(find_context(&context));
    return context ? cudaSuccess : cudaSetDevice(chosen_device);
}

#define IN_CONTEXT(call) \
    TRY(ensure_context()); \
    return report(call)

CUresult copy(void* target, const void* source, size_t size, cudaMemcpyKind kind, CUstream stream) {
    CUdeviceptr to = CUdeviceptr(target), from = CUdeviceptr(source);
    switch (kind) {
        case cudaMemcpyHostToDevice: return cuMemcpyHtoDAsync(to, source, size, stream);
        case cudaMemcpyDeviceToHost: return cuMemcpyDtoHAsync(target, from, size, stream);
        case cudaMemcpyDeviceToDevice: return cuMemcpyDtoDAsync(to, from, size, stream);
        default: return cuMemcpyAsync(to, from, size, stream);
    }
}

cudaError_t launch(const void* kernel, cudaStream_t stream) {
    auto found = kernel_names.find(kernel);
    IN_CONTEXT(standin_launch_native(found == kernel_names.end() ? "?" : found->second, stream));
}

}  // namespace

extern "C" {

// ---- Errors and versions.

cudaError_t cudaPeekAtLastError() { return last_error; }

cudaError_t cudaGetLastError() {
    cudaError_t error = last_error;
    last_error = cudaSuccess;
    return error;
}

const char* cudaGetErrorName(cudaError_t error) {
    const char* text;
    return cuGetErrorName(CUresult(error), &text) ? "unrecognized error code" : text;
}

const char* cudaGetErrorString(cudaError_t error) {
    const char* text;
    return cuGetErrorString(CUresult(error), &text) ? "unrecognized error code" : text;
}

cudaError_t cudaDriverGetVersion(int* version) { return report(cuDriverGetVersion(version)); }

cudaError_t cudaRuntimeGetVersion(int* version) {
    *version = CUDART_VERSION;
    return cudaSuccess;
}

cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned,
                                             unsigned long long,
                                             cudaDriverEntryPointQueryResult* result) {
    *function = dlsym(RTLD_DEFAULT, (name + std::string("_v2")).c_str());
    if (!*function) *function = dlsym(RTLD_DEFAULT, name);
    // torch does without the driver's log if there is none.
    if (!strncmp(name, "cuLogs", 6)) *function = nullptr;
    if (result) *result = *function ? cudaDriverEntryPointSuccess : cudaDriverEntryPointSymbolNotFound;
    return cudaSuccess;
}

// ---- Devices. Of these calls, only the last two make a context.

cudaError_t cudaGetDeviceCount(int* count) {
    TRY(cuInit(0));
    return report(cuDeviceGetCount(count));
}

cudaError_t cudaGetDevice(int* device) {
    CUcontext context;
    TRY(find_context(&context));
    *device = chosen_device;
    return context ? report(cuCtxGetDevice(device)) : cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int device) {
    TRY(cuInit(0));
    return report(cuDeviceGetAttribute(value, CUdevice_attribute(attribute), device));
}

// The struct is that of the installed headers: CUDA 12's and 13's differ.
cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int device) {
    *properties = {};
    TRY(cuInit(0));
    TRY(cuDeviceGetName(properties->name, sizeof properties->name, device));
    properties->major = 9;
    properties->totalGlobalMem = size_t(80) << 30;
    properties->multiProcessorCount = 132;
    properties->warpSize = 32;
    properties->pciBusID = device;
    properties->unifiedAddressing = 1;
    properties->sharedMemPerBlock = 48 << 10;
    properties->maxThreadsPerMultiProcessor = 2048;
    properties->maxThreadsPerBlock = 1024;
    for (int axis = 0; axis < 3; axis++) {
        properties->maxGridSize[axis] = axis ? 65535 : INT32_MAX;
        properties->maxThreadsDim[axis] = axis < 2 ? 1024 : 64;
    }
    return cudaSuccess;
}

cudaError_t cudaDeviceCanAccessPeer(int* can_access, int, int) {
    *can_access = 0;
    return cudaSuccess;
}

cudaError_t cudaSetDevice(int device) {
    static std::atomic<CUcontext> retained[64];
    TRY(cuInit(0));
    TRY(cuDeviceGet(&device, device));
    CUcontext context = retained[device];
    if (!context) TRY(cuDevicePrimaryCtxRetain(&context, device));
    retained[device] = context;
    chosen_device = device;
    return report(cuCtxSetCurrent(context));
}

cudaError_t cudaDeviceSynchronize() { IN_CONTEXT(cuCtxSynchronize()); }

// ---- Memory.

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) { IN_CONTEXT(cuMemGetInfo(free, total)); }

cudaError_t cudaMalloc(void** start, size_t size) {
    *start = nullptr;
    IN_CONTEXT(size ? cuMemAlloc((CUdeviceptr*)start, size) : CUDA_SUCCESS);
}

cudaError_t cudaFree(void* start) {
    IN_CONTEXT(start ? cuMemFree(CUdeviceptr(start)) : CUDA_SUCCESS);
}

cudaError_t cudaMallocAsync(void** start, size_t size, cudaStream_t stream) {
    IN_CONTEXT(cuMemAllocAsync((CUdeviceptr*)start, size, stream));
}

cudaError_t cudaFreeAsync(void* start, cudaStream_t stream) {
    IN_CONTEXT(cuMemFreeAsync(CUdeviceptr(start), stream));
}

cudaError_t cudaHostAlloc(void** start, size_t size, unsigned flags) {
    IN_CONTEXT(cuMemHostAlloc(start, size, flags));
}

cudaError_t cudaFreeHost(void* start) { IN_CONTEXT(cuMemFreeHost(start)); }

cudaError_t cudaHostRegister(void* start, size_t size, unsigned flags) {
    IN_CONTEXT(cuMemHostRegister(start, size, flags));
}

cudaError_t cudaHostUnregister(void* start) { IN_CONTEXT(cuMemHostUnregister(start)); }

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* result, const void* pointer) {
    CUpointer_attribute attributes[] = {
        CU_POINTER_ATTRIBUTE_MEMORY_TYPE, CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL,
        CU_POINTER_ATTRIBUTE_DEVICE_POINTER, CU_POINTER_ATTRIBUTE_HOST_POINTER};
    void* values[] = {&result->type, &result->device, &result->devicePointer, &result->hostPointer};
    IN_CONTEXT(cuPointerGetAttributes(4, attributes, values, CUdeviceptr(pointer)));
}

cudaError_t cudaMemcpyAsync(void* target, const void* source, size_t size, cudaMemcpyKind kind,
                            cudaStream_t stream) {
    IN_CONTEXT(copy(target, source, size, kind, stream));
}

cudaError_t cudaMemcpy(void* target, const void* source, size_t size, cudaMemcpyKind kind) {
    TRY(cudaMemcpyAsync(target, source, size, kind, cudaStreamLegacy));
    return cudaStreamSynchronize(cudaStreamLegacy);
}

cudaError_t cudaMemcpyPeerAsync(void* target, int, const void* source, int, size_t size,
                                cudaStream_t stream) {
    return cudaMemcpyAsync(target, source, size, cudaMemcpyDeviceToDevice, stream);
}

cudaError_t cudaMemsetAsync(void* start, int byte, size_t size, cudaStream_t stream) {
    IN_CONTEXT(cuMemsetD8Async(CUdeviceptr(start), byte, size, stream));
}

// ---- Streams and events.

cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
    IN_CONTEXT(cuCtxGetStreamPriorityRange(least, greatest));
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned flags, int priority) {
    IN_CONTEXT(cuStreamCreateWithPriority(stream, flags, priority));
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned flags) {
    IN_CONTEXT(cuStreamCreate(stream, flags));
}

cudaError_t cudaStreamCreate(cudaStream_t* stream) { IN_CONTEXT(cuStreamCreate(stream, 0)); }
cudaError_t cudaStreamDestroy(cudaStream_t stream) { IN_CONTEXT(cuStreamDestroy(stream)); }
cudaError_t cudaStreamQuery(cudaStream_t stream) { IN_CONTEXT(cuStreamQuery(stream)); }
cudaError_t cudaStreamSynchronize(cudaStream_t stream) { IN_CONTEXT(cuStreamSynchronize(stream)); }

cudaError_t cudaStreamGetFlags(cudaStream_t stream, unsigned* flags) {
    IN_CONTEXT(cuStreamGetFlags(stream, flags));
}

cudaError_t cudaStreamGetPriority(cudaStream_t stream, int* priority) {
    IN_CONTEXT(cuStreamGetPriority(stream, priority));
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned flags) {
    IN_CONTEXT(cuStreamWaitEvent(stream, event, flags));
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned flags) {
    IN_CONTEXT(cuEventCreate(event, flags));
}

cudaError_t cudaEventDestroy(cudaEvent_t event) { IN_CONTEXT(cuEventDestroy(event)); }
cudaError_t cudaEventQuery(cudaEvent_t event) { IN_CONTEXT(cuEventQuery(event)); }
cudaError_t cudaEventSynchronize(cudaEvent_t event) { IN_CONTEXT(cuEventSynchronize(event)); }

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
    IN_CONTEXT(cuEventRecord(event, stream));
}

cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned) {
    return cudaEventRecord(event, stream);
}

// ---- Graph capture.

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode) {
    TRY(cuInit(0));
    return report(cuThreadExchangeStreamCaptureMode((CUstreamCaptureMode*)mode));
}

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode mode) {
    IN_CONTEXT(cuStreamBeginCapture(stream, CUstreamCaptureMode(mode)));
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t* graph) {
    IN_CONTEXT(cuStreamEndCapture(stream, graph));
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status) {
    IN_CONTEXT(cuStreamIsCapturing(stream, (CUstreamCaptureStatus*)status));
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus* status,
                                     unsigned long long* id, cudaGraph_t* graph,
                                     const cudaGraphNode_t**,
#if CUDART_VERSION >= 13000
                                     const cudaGraphEdgeData**,
#endif
                                     size_t* dependencies) {
    if (id) *id = uintptr_t(stream);
    if (graph) *graph = cudaGraph_t(stream);
    if (dependencies) *dependencies = 0;
    return cudaStreamIsCapturing(stream, status);
}

cudaError_t cudaGraphGetNodes(cudaGraph_t, cudaGraphNode_t*, size_t* count) {
    *count = 1;
    return cudaSuccess;
}

cudaError_t cudaGraphInstantiate(cudaGraphExec_t* result, cudaGraph_t graph, unsigned long long) {
    *result = cudaGraphExec_t(graph);
    return cudaSuccess;
}

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* result, cudaGraph_t graph,
                                          unsigned long long flags) {
    return cudaGraphInstantiate(result, graph, flags);
}

cudaError_t cudaGraphDestroy(cudaGraph_t) { return cudaSuccess; }
cudaError_t cudaGraphExecDestroy(cudaGraphExec_t) { return cudaSuccess; }

// ---- Kernels that nvcc compiled into a library, and the calls that it generates for them.

void** __cudaRegisterFatBinary(void*) {
    static void* handle;
    return &handle;
}

void __cudaRegisterFatBinaryEnd() {}
void __cudaUnregisterFatBinary() {}
void __cudaRegisterVar() {}

void __cudaRegisterFunction(void**, const void* kernel, char*, const char* name) {
    kernel_names[kernel] = name;
}

cudaError_t __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared, cudaStream_t stream) {
    next_launch = {grid, block, shared, stream};
    return cudaSuccess;
}

cudaError_t __cudaPopCallConfiguration(dim3* grid, dim3* block, size_t* shared, cudaStream_t* stream) {
    *grid = next_launch.grid;
    *block = next_launch.block;
    *shared = next_launch.shared_bytes;
    *stream = next_launch.stream;
    return cudaSuccess;
}

cudaError_t __cudaGetKernel(const void** handle, const void* kernel) {
    *handle = kernel;
    return cudaSuccess;
}

cudaError_t __cudaLaunchKernel(const void* kernel, dim3, dim3, void**, size_t, cudaStream_t stream) {
    return launch(kernel, stream);
}

cudaError_t cudaLaunchKernel(const void* kernel, dim3, dim3, void**, size_t, cudaStream_t stream) {
    return launch(kernel, stream);
}

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t* config, const void* kernel, void**) {
    return launch(kernel, config->stream);
}

}  // extern "C"
