// Modules and launches. What runs is the kernel's twin: its own source, compiled for the host with
// -fsanitize=thread, which makes each load and store call a hook. The hooks are here, and not the
// sanitizer's. They stop the kernel at an access that a GPU would refuse, and record the others.
#include <dlfcn.h>

#include <csetjmp>

#include "../kernel/twin.h"
#include "machine.h"

struct CUmod_st {
    CUcontext context;
    // Empty for a cubin.
    std::string ptx;
    bool is_loaded = true;
};

struct CUfunc_st {
    CUmodule module;
    std::string name;
    const Twin* twin;
};

namespace {

Handles<CUmod_st> modules;
Handles<CUfunc_st> functions;

// Accesses are recorded in units of this size. Allocators hand out nothing smaller.
const Address GRAIN = 256, CACHED_GRAINS = 256;

// One run of a kernel, one thread after another.
struct Run {
    CUcontext context;
    Position position;
    // The kernel's local variables lie below this, on the stack.
    Address stack_top;
    std::map<Address, Exposed> exposed;
    // Indexed by whether the access writes.
    std::vector<Address> grains[2];
    Address checked[2][CACHED_GRAINS] = {};
    const char* mistake = nullptr;
    std::jmp_buf stop;
}* running;

[[noreturn]] void stop_kernel(const char* mistake) {
    running->mistake = mistake;
    std::longjmp(running->stop, 1);
}

void check_and_record(Address address, size_t size, bool writes) {
    if (address < running->stack_top && address > Address(__builtin_frame_address(0))) return;
    const Allocation* found = find_allocation(address);
    if (!found || address + size > found->end) stop_kernel("an access out of bounds");
    if (found->context != running->context && !found->is_portable) {
        stop_kernel("an access to another device's memory");
    }
    running->exposed.try_emplace(found->start, found->start, found->end - found->start);
    Address grain = address / GRAIN;
    running->grains[writes].push_back(grain);
    if (grain * GRAIN >= found->start && (grain + 1) * GRAIN <= found->end) {
        running->checked[writes][grain % CACHED_GRAINS] = grain;
    }
}

inline void touch(void* pointer, size_t size, bool writes) {
    Address address = Address(pointer), grain = address / GRAIN;
    if (address % size) stop_kernel("a misaligned access");
    if (!grain || running->checked[writes][grain % CACHED_GRAINS] != grain) {
        check_and_record(address, size, writes);
    }
}

// A struct is copied in words of up to 16 bytes, or as its size allows.
void touch_struct(void* pointer, size_t size, bool writes) {
    size_t word = size == 16 ? 16 : std::min<size_t>(8, size & -size);
    for (size_t offset = 0; offset < size; offset += word) touch((char*)pointer + offset, word, writes);
}

Ranges as_ranges(std::vector<Address>& grains) {
    std::sort(grains.begin(), grains.end());
    Ranges ranges;
    for (Address grain : grains) {
        if (ranges.empty() || ranges.back().second < grain * GRAIN) ranges.push_back({grain * GRAIN, 0});
        ranges.back().second = (grain + 1) * GRAIN;
    }
    return ranges;
}

uint64_t volume(Index size) { return uint64_t(size.x) * size.y * size.z; }

Index index_of(uint64_t number, Index size) {
    if (size.y == 1 && size.z == 1) return {unsigned(number), 0, 0};
    return {unsigned(number % size.x), unsigned(number / size.x % size.y),
            unsigned(number / size.x / size.y)};
}

void run_threads(const Twin& twin, void* const* arguments) {
    Position& position = running->position;
    if (setjmp(running->stop)) return;
    // Backwards, so that a kernel which counts on the order of its blocks is found out.
    for (uint64_t block = volume(position.grid_size); block--;) {
        position.block = index_of(block, position.grid_size);
        for (uint64_t thread = 0; thread < volume(position.block_size); thread++) {
            position.thread = index_of(thread, position.block_size);
            twin.run(arguments);
        }
    }
}

Accesses run_kernel(const CUfunc_st& function, Index grid, Index block, std::vector<std::string> values) {
    std::vector<void*> arguments;
    for (std::string& value : values) arguments.push_back(value.data());
    Run run{function.module->context, {{}, {}, block, grid}, Address(__builtin_frame_address(0))};
    running = &run;
    run_threads(*function.twin, arguments.data());
    if (run.mistake) fault("the kernel made " + std::string(run.mistake));
    return {as_ranges(run.grains[false]), as_ranges(run.grains[true])};
}

void check_ptx(const std::string& ptx) {
    int major, minor, target;
    size_t version_at = ptx.find("\n.version "), target_at = ptx.find("\n.target ");
    if (version_at == ptx.npos || target_at == ptx.npos ||
        sscanf(&ptx[version_at], " .version %d.%d", &major, &minor) != 2 ||
        sscanf(&ptx[target_at], " .target sm_%d", &target) != 1) {
        misuse(CUDA_ERROR_INVALID_IMAGE, "neither PTX nor a cubin");
    }
    // A string that lacks its final zero goes on into whatever follows it.
    if (target > 90 || ptx[ptx.find_last_not_of(" \t\r\n")] != '}') {
        misuse(CUDA_ERROR_INVALID_PTX, "PTX that this device cannot compile");
    }
    // CUDA 12.3, for example, brought PTX 8.3.
    if ((major + 4) * 1000 + minor * 10 > settings.driver_version) {
        refuse(CUDA_ERROR_UNSUPPORTED_PTX_VERSION);
    }
}

// Returns the stream, or null if the launch goes into a graph.
CUstream count_launch(CUstream handle) {
    CUstream stream = find_stream(handle);
    if (stream->context != current_context()) {
        misuse(CUDA_ERROR_INVALID_HANDLE, "a stream of another context");
    }
    if (is_captured(stream)) return nullptr;
    static int64_t& launches = counter("launches");
    launches++;
    return stream;
}

}  // namespace

CUresult cuModuleLoadData(CUmodule* module, const void* image) {
    return call(__func__, Needs::CONTEXT, [&] {
        require_no_capture();
        bool is_cubin = !strncmp((const char*)image, "\177ELF", 4);
        std::string ptx = is_cubin ? "" : "\n" + std::string((const char*)image);
        if (!is_cubin) check_ptx(ptx);
        *module = modules.add({current_context(), ptx});
    });
}

CUresult cuModuleLoadDataEx(CUmodule* module, const void* image, unsigned, CUjit_option*, void**) {
    return cuModuleLoadData(module, image);
}

CUresult cuModuleUnload(CUmodule module) {
    return call(__func__, Needs::INIT, [&] {
        modules.remove(module);
        module->is_loaded = false;
    });
}

CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char* name) {
    return call(__func__, Needs::CONTEXT, [&] {
        const std::string &ptx = modules[module].ptx, entry = ".entry " + std::string(name) + "(";
        if (!ptx.empty() && ptx.find(entry) == ptx.npos) refuse(CUDA_ERROR_NOT_FOUND);
        auto twin = (const Twin*)dlsym(RTLD_DEFAULT, ("twin_" + std::string(name)).c_str());
        *function = functions.add({module, name, twin});
    });
}

CUresult cuLaunchKernel(CUfunction function, unsigned grid_x, unsigned grid_y, unsigned grid_z,
                        unsigned block_x, unsigned block_y, unsigned block_z, unsigned shared_bytes,
                        CUstream handle, void** arguments, void** extra) {
    return call(__func__, Needs::CONTEXT, [&] {
        CUmodule module = functions[function].module;
        if (!module->is_loaded || module->context != current_context()) {
            misuse(CUDA_ERROR_INVALID_HANDLE, "a kernel that is not loaded in this context");
        }
        Index grid = {grid_x, grid_y, grid_z}, block = {block_x, block_y, block_z};
        if (!volume(grid) || grid_x > INT32_MAX || std::max(grid_y, grid_z) > 65535 ||
            !volume(block) || volume(block) > 1024 || block_z > 64 || shared_bytes > 48 << 10) {
            misuse(CUDA_ERROR_INVALID_VALUE, "a bad grid or block");
        }
        if (!arguments || extra) misuse(CUDA_ERROR_INVALID_VALUE, "no list of arguments");
        CUstream stream = count_launch(handle);
        if (settings.skips_work) return;
        if (!stream) return fault("a kernel went into a graph, and did not run");
        if (!function->twin) return fault("the kernel " + function->name + " has no twin");
        std::vector<std::string> values;
        for (size_t index = 0; index < function->twin->parameters; index++) {
            values.emplace_back((const char*)arguments[index], function->twin->sizes[index]);
        }
        schedule(stream, {"kernel", [=] { return run_kernel(*function, grid, block, values); }});
    });
}

#define HOOKS(size)                                                       \
    void __tsan_read##size(void* pointer) { touch(pointer, size, false); } \
    void __tsan_write##size(void* pointer) { touch(pointer, size, true); }

extern "C" {

HOOKS(1) HOOKS(2) HOOKS(4) HOOKS(8) HOOKS(16)
void __tsan_read_range(void* pointer, size_t size) { touch_struct(pointer, size, false); }
void __tsan_write_range(void* pointer, size_t size) { touch_struct(pointer, size, true); }
void __tsan_init() {}

Position standin_position() { return running->position; }

// A kernel that was compiled into a library. It cannot run.
CUresult standin_launch_native(const char* name, CUstream stream) {
    return call(__func__, Needs::CONTEXT, [&] {
        bool is_sleep = strstr(name, "spin_kernel");
        if (count_launch(stream) && !settings.skips_work && !is_sleep) {
            fault("the kernel " + std::string(name) + " has no twin");
        }
    });
}

// The next two serve twins that are written in Python. The first reads device memory as a kernel
// on `stream` would find it, without the host learning that any work has finished.
CUresult standin_peek(CUstream handle, void* target, Address source, size_t size) {
    return call(__func__, Needs::CONTEXT, [&] {
        CUstream stream = find_stream(handle);
        if (!stream->capture) run_until(predecessors(stream));
        Exposed exposed(source, size);
        memcpy(target, (const void*)source, size);
    });
}

// Queues a kernel that writes `result` to the range. If that is null, it only reads the range.
CUresult standin_queue_access(CUstream handle, const char* result, Address start, size_t size) {
    return call(__func__, Needs::CONTEXT, [&] {
        CUstream stream = find_stream(handle);
        if (is_captured(stream)) return;
        Ranges range = {{start, start + size}};
        if (!result) return schedule(stream, {"kernel", [=] { return Accesses{range, {}}; }});
        counter("launches")++;
        schedule(stream, {"kernel", [=, bytes = std::string(result, size)] {
            Exposed exposed(start, size);
            memcpy((void*)start, bytes.data(), size);
            return Accesses{{}, range};
        }});
    });
}

}  // extern "C"
