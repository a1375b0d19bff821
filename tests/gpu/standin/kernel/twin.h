// What CUDA gives a kernel, for a host compiler, and how the stand-in's driver calls the result.
#pragma once

#include <cstddef>
#include <cstring>
#include <utility>

#define __global__
#define __device__
#define __forceinline__ inline
#define __launch_bounds__(...)

struct Index {
    unsigned x, y, z;
};

struct Position {
    Index thread, block, block_size, grid_size;
};
// A call, so that it does not count as an access.
extern "C" Position standin_position() __attribute__((const));

#define threadIdx standin_position().thread
#define blockIdx standin_position().block
#define blockDim standin_position().block_size
#define gridDim standin_position().grid_size

// A kernel, compiled for the host. Each is exported as `twin_` and its name.
struct Twin {
    size_t parameters, sizes[16];
    void (*run)(void* const* arguments);
};

template <auto kernel, typename... Parameters>
struct TwinOf {
    // Its reads of the arguments are not the kernel's.
    template <size_t... index>
    __attribute__((no_sanitize("thread"))) static void run(void* const* arguments) {
        kernel(*(Parameters*)arguments[index]...);
    }

    template <size_t... index>
    static constexpr Twin make(std::index_sequence<index...>) {
        return {sizeof...(index), {sizeof(Parameters)...}, run<index...>};
    }
};

template <auto kernel, typename... Parameters>
constexpr Twin twin_of(void (*)(Parameters...)) {
    return TwinOf<kernel, Parameters...>::make(std::index_sequence_for<Parameters...>());
}

#define EXPORT_TWIN(name) extern "C" const Twin twin_##name = twin_of<name>(name);
