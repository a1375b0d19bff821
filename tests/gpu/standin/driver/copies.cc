// Copies and memsets.
#include "machine.h"

namespace {

enum class Side { HOST, DEVICE, EITHER };

// Checks one end of a copy. Returns whether it is pageable.
bool check_range(Address start, size_t size, Side side) {
    const Allocation *first = find_allocation(start), *last = find_allocation(start + size - 1);
    bool is_device = is_device_address(start);
    // Pinned memory has a device address too.
    if (side == Side::HOST ? is_device : side == Side::DEVICE && !is_device && !first) {
        misuse(CUDA_ERROR_INVALID_VALUE, "a copy in the wrong direction");
    }
    if (!start || (is_device && (!first || first != last))) {
        misuse(CUDA_ERROR_INVALID_VALUE, "a copy out of bounds");
    }
    // A range that is only partly pinned.
    if (first != last) refuse(CUDA_ERROR_INVALID_VALUE);
    if (first && !is_device && !first->is_portable && first->context != current_context()) {
        fault("memory was pinned for another device alone");
    }
    return !first;
}

// The driver lets these pass, but the copy is then ordered with the wrong device's work.
void check_devices(Address target, Address source, CUstream stream) {
    if (stream->context != current_context()) fault("a copy on a stream of another context");
    if (is_device_address(target) == is_device_address(source)) return;
    if (find_allocation(is_device_address(target) ? target : source)->context != stream->context) {
        fault("a copy of another device's memory");
    }
}

bool is_still_allocated(Address start) {
    bool is_freed = is_device_address(start) && !find_allocation(start);
    if (is_freed) fault("a copy of freed memory");
    return !is_freed;
}

void queue_copy(Address target, Side to, Address source, Side from, size_t size, CUstream handle) {
    CUstream stream = find_stream(handle);
    if (!size) return;
    bool is_to_pageable = check_range(target, size, to);
    bool is_from_pageable = check_range(source, size, from);
    check_devices(target, source, stream);
    if (is_captured(stream)) return fault("a copy went into a graph, and did not run");
    static int64_t &transfers = counter("transfers"), &pageable = counter("pageable transfers");
    transfers++;
    pageable += is_to_pageable || is_from_pageable;
    if (settings.skips_work) return;
    // CUDA reads a pageable source before it returns. It promises nothing for a pageable target.
    std::string snapshot((const char*)source, is_from_pageable ? size : 0);
    schedule(stream, {"copy", [=, snapshot = std::move(snapshot)]() -> Accesses {
        if (!is_still_allocated(target) || !is_still_allocated(source)) return {};
        Exposed exposed_target(target, size), exposed_source(source, size);
        memmove((void*)target, is_from_pageable ? snapshot.data() : (const char*)source, size);
        return {Ranges(!is_from_pageable, {source, source + size}), {{target, target + size}}};
    }});
}

}  // namespace

CUresult cuMemcpyAsync(CUdeviceptr target, CUdeviceptr source, size_t size, CUstream stream) {
    return call(__func__, Needs::CONTEXT, [&] {
        queue_copy(target, Side::EITHER, source, Side::EITHER, size, stream);
    });
}

CUresult cuMemcpyHtoDAsync(CUdeviceptr target, const void* source, size_t size, CUstream stream) {
    return call(__func__, Needs::CONTEXT, [&] {
        queue_copy(target, Side::DEVICE, Address(source), Side::HOST, size, stream);
    });
}

CUresult cuMemcpyDtoHAsync(void* target, CUdeviceptr source, size_t size, CUstream stream) {
    return call(__func__, Needs::CONTEXT, [&] {
        queue_copy(Address(target), Side::HOST, source, Side::DEVICE, size, stream);
    });
}

CUresult cuMemcpyDtoDAsync(CUdeviceptr target, CUdeviceptr source, size_t size, CUstream stream) {
    return call(__func__, Needs::CONTEXT, [&] {
        queue_copy(target, Side::DEVICE, source, Side::DEVICE, size, stream);
    });
}

CUresult cuMemsetD8Async(CUdeviceptr target, unsigned char byte, size_t size, CUstream handle) {
    return call(__func__, Needs::CONTEXT, [&] {
        CUstream stream = find_stream(handle);
        if (!size) return;
        check_range(target, size, Side::DEVICE);
        check_devices(target, 0, stream);
        if (is_captured(stream)) return;
        schedule(stream, {"memset", [=]() -> Accesses {
            if (!is_still_allocated(target)) return {};
            Exposed exposed(target, size);
            memset((void*)target, byte, size);
            return {{}, {{target, target + size}}};
        }});
    });
}
