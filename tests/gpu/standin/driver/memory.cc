// Device memory, pinned memory and registered memory.
#include <sys/mman.h>

#include "machine.h"

namespace {

const size_t PAGE = 4096, DEVICE_CAPACITY = size_t(80) << 30, ADDRESS_SPACE = size_t(4) << 40;
// The step between allocations. A gap follows each, so that no stray access lands in another.
const size_t ALLOCATION_STEP = 2 << 20;
const int POISON = 0xA5, RESERVED = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;

auto& allocations = *new std::map<Address, Allocation>;
// Device addresses are taken from one reserved range, and are never used twice.
Address first_device_address, next_device_address;

size_t round_up(size_t size, size_t step) { return (size + step - 1) / step * step; }

void count_bytes(const Allocation& allocation, int sign) {
    bool is_device = allocation.type == CU_MEMORYTYPE_DEVICE;
    counter(is_device ? "device bytes" : "pinned bytes") += sign * (allocation.end - allocation.start);
    counter("peak device bytes") = std::max(counter("peak device bytes"), counter("device bytes"));
}

void add(const Allocation& allocation) {
    allocations[allocation.start] = allocation;
    count_bytes(allocation, 1);
}

void remove(Allocation allocation) {
    allocations.erase(allocation.start);
    count_bytes(allocation, -1);
    void* start = (void*)allocation.start;
    size_t size = allocation.end - allocation.start;
    if (allocation.type == CU_MEMORYTYPE_DEVICE) {
        mmap(start, size, PROT_NONE, RESERVED | MAP_FIXED, -1, 0);
    } else if (!allocation.is_registered) {
        munmap(start, size);
    }
}

Address allocate_on_device(size_t size, CUcontext context) {
    if (!size) refuse(CUDA_ERROR_INVALID_VALUE);
    if (size > DEVICE_CAPACITY - counter("device bytes")) refuse(CUDA_ERROR_OUT_OF_MEMORY);
    if (!first_device_address) {
        Address reserved = Address(mmap(nullptr, ADDRESS_SPACE, PROT_NONE, RESERVED, -1, 0));
        first_device_address = next_device_address = round_up(reserved, ALLOCATION_STEP);
    }
    Address start = next_device_address;
    next_device_address += round_up(size + PAGE, ALLOCATION_STEP);
    if (!settings.skips_work) {
        Exposed exposed(start, size);
        madvise((void*)start, size, MADV_HUGEPAGE);
        memset((void*)start, POISON, size);
    }
    counter("device allocations")++;
    add({start, start + size, CU_MEMORYTYPE_DEVICE, context});
    return start;
}

Allocation allocation_at(Address start, CUmemorytype type, bool is_registered) {
    auto found = allocations.find(start);
    if (found != allocations.end() && found->second.type == type &&
        found->second.is_registered == is_registered) {
        return found->second;
    }
    if (is_registered) refuse(CUDA_ERROR_HOST_MEMORY_NOT_REGISTERED);
    misuse(CUDA_ERROR_INVALID_VALUE, "no such allocation");
}

// Freeing waits for all work that could use the memory.
void free_now(Address start, CUmemorytype type, bool is_registered) {
    require_no_capture();
    Allocation allocation = allocation_at(start, type, is_registered);
    counter("waits")++;
    wait_for(all_work(type == CU_MEMORYTYPE_DEVICE ? allocation.context : nullptr));
    remove(allocation);
}

// With no allocation, it writes the attribute's null value.
void read_attribute(void* value, CUpointer_attribute attribute, Address address) {
    const Allocation none = {}, *found = find_allocation(address), &memory = found ? *found : none;
    bool is_host = memory.type == CU_MEMORYTYPE_HOST;
    switch (attribute) {
        case CU_POINTER_ATTRIBUTE_CONTEXT: *(CUcontext*)value = memory.context; break;
        case CU_POINTER_ATTRIBUTE_MEMORY_TYPE: *(unsigned*)value = memory.type; break;
        case CU_POINTER_ATTRIBUTE_DEVICE_POINTER: *(Address*)value = found ? address : 0; break;
        case CU_POINTER_ATTRIBUTE_HOST_POINTER: *(Address*)value = is_host ? address : 0; break;
        case CU_POINTER_ATTRIBUTE_IS_MANAGED: *(bool*)value = false; break;
        case CU_POINTER_ATTRIBUTE_RANGE_START_ADDR: *(Address*)value = memory.start; break;
        case CU_POINTER_ATTRIBUTE_RANGE_SIZE: *(size_t*)value = memory.end - memory.start; break;
        case CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL:
            *(int*)value = found ? memory.context->device : CU_DEVICE_INVALID;
            break;
        default: misuse(CUDA_ERROR_INVALID_VALUE, "the attribute is not modelled");
    }
}

}  // namespace

const Allocation* find_allocation(Address address) {
    auto after = allocations.upper_bound(address);
    if (after == allocations.begin()) return nullptr;
    const Allocation& before = std::prev(after)->second;
    return address < before.end ? &before : nullptr;
}

bool is_device_address(Address address) {
    return first_device_address && address - first_device_address < ADDRESS_SPACE - ALLOCATION_STEP;
}

Exposed::Exposed(Address start, size_t size) : start(start), size(size) {
    protect(PROT_READ | PROT_WRITE);
}

Exposed::~Exposed() { protect(PROT_NONE); }

void Exposed::protect(int access) const {
    if (is_device_address(start)) mprotect((void*)(start - start % PAGE), size + start % PAGE, access);
}

CUresult cuMemGetInfo(size_t* free, size_t* total) {
    return call(__func__, Needs::CONTEXT, [&] {
        *total = DEVICE_CAPACITY;
        *free = DEVICE_CAPACITY - counter("device bytes");
    });
}

CUresult cuMemAlloc(CUdeviceptr* start, size_t size) {
    return call(__func__, Needs::CONTEXT, [&] {
        require_no_capture();
        *start = allocate_on_device(size, current_context());
    });
}

CUresult cuMemFree(CUdeviceptr start) {
    return call(__func__, Needs::CONTEXT, [&] { free_now(start, CU_MEMORYTYPE_DEVICE, false); });
}

// To the race detector, allocating and freeing in a stream's order are writes.
CUresult cuMemAllocAsync(CUdeviceptr* result, size_t size, CUstream handle) {
    return call(__func__, Needs::CONTEXT, [&] {
        CUstream stream = find_stream(handle);
        require_no_capture(stream);
        Address start = *result = allocate_on_device(size, stream->context);
        schedule(stream, {"allocation", [=] { return Accesses{{}, {{start, start + size}}}; }});
    });
}

CUresult cuMemFreeAsync(CUdeviceptr start, CUstream handle) {
    return call(__func__, Needs::CONTEXT, [&] {
        CUstream stream = find_stream(handle);
        require_no_capture(stream);
        Allocation allocation = allocation_at(start, CU_MEMORYTYPE_DEVICE, false);
        if (settings.skips_work) return remove(allocation);
        schedule(stream, {"free", [=] {
            remove(allocation);
            return Accesses{{}, {{allocation.start, allocation.end}}};
        }});
    });
}

CUresult cuMemHostAlloc(void** result, size_t size, unsigned) {
    return call(__func__, Needs::CONTEXT, [&] {
        require_no_capture();
        *result = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
        if (*result == MAP_FAILED) refuse(CUDA_ERROR_OUT_OF_MEMORY);
        memset(*result, POISON, size);
        // With unified addressing, it is portable whatever the flags say.
        Address start = Address(*result);
        add({start, start + size, CU_MEMORYTYPE_HOST, current_context(), false, true});
    });
}

CUresult cuMemFreeHost(void* start) {
    return call(__func__, Needs::CONTEXT, [&] {
        free_now(Address(start), CU_MEMORYTYPE_HOST, false);
    });
}

CUresult cuMemHostRegister(void* pointer, size_t size, unsigned flags) {
    return call(__func__, Needs::CONTEXT, [&] {
        require_no_capture();
        counter("registrations")++;
        Address start = Address(pointer);
        if (!start || !size || is_device_address(start)) refuse(CUDA_ERROR_INVALID_VALUE);
        auto next = allocations.lower_bound(start);
        if (find_allocation(start) || (next != allocations.end() && next->first < start + size)) {
            refuse(CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED);
        }
        bool is_portable = flags & CU_MEMHOSTREGISTER_PORTABLE;
        add({start, start + size, CU_MEMORYTYPE_HOST, current_context(), true, is_portable});
    });
}

CUresult cuMemHostUnregister(void* start) {
    return call(__func__, Needs::CONTEXT, [&] {
        free_now(Address(start), CU_MEMORYTYPE_HOST, true);
    });
}

CUresult cuMemHostGetDevicePointer(CUdeviceptr* result, void* pointer, unsigned flags) {
    return call(__func__, Needs::CONTEXT, [&] {
        const Allocation* found = find_allocation(Address(pointer));
        if (flags || !found || found->type != CU_MEMORYTYPE_HOST) refuse(CUDA_ERROR_INVALID_VALUE);
        *result = Address(pointer);
    });
}

CUresult cuPointerGetAttribute(void* value, CUpointer_attribute attribute, CUdeviceptr address) {
    return call(__func__, Needs::INIT, [&] {
        if (!find_allocation(address)) refuse(CUDA_ERROR_INVALID_VALUE);
        read_attribute(value, attribute, address);
    });
}

CUresult cuPointerGetAttributes(unsigned count, CUpointer_attribute* attributes, void** values,
                                CUdeviceptr address) {
    return call(__func__, Needs::INIT, [&] {
        for (unsigned index = 0; index < count; index++) {
            read_attribute(values[index], attributes[index], address);
        }
    });
}
