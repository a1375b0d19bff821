// Runs the kernel one thread after another, and stops it at an access that a GPU would refuse.
#include <algorithm>
#include <csetjmp>
#include <cstdint>

#include "twin.h"

extern "C" void gather(const long long* table, char* buffer);

namespace {

enum Fault { NONE, OUT_OF_BOUNDS, MISALIGNED };
enum Mark { READ = 1, WRITTEN = 2 };
const uint64_t GRAIN = 512;

struct Range {
    uint64_t start, size;
    uint8_t* marks;
};

Index thread_now, block_now, threads_in_block;
const Range *first_range, *last_range;
std::jmp_buf stop;

void touch(void* pointer, uint64_t size, Mark mark) {
    uint64_t address = (uint64_t)pointer;
    auto before = [](uint64_t address, const Range& range) { return address < range.start; };
    const Range* range = std::upper_bound(first_range, last_range, address, before);
    if (range-- == first_range || address + size > range->start + range->size) {
        std::longjmp(stop, OUT_OF_BOUNDS);
    }
    if (address % size) std::longjmp(stop, MISALIGNED);
    range->marks[(address - range->start) / GRAIN] |= mark;
}

}  // namespace

Index thread_index() { return thread_now; }
Index block_index() { return block_now; }
Index block_size() { return threads_in_block; }

#define HOOKS(size)                                               \
    void __tsan_read##size(void* at) { touch(at, size, READ); } \
    void __tsan_write##size(void* at) { touch(at, size, WRITTEN); }

extern "C" {

HOOKS(1) HOOKS(2) HOOKS(4) HOOKS(8) HOOKS(16)
void __tsan_read_range(void* at, uint64_t size) { touch(at, size, READ); }
void __tsan_write_range(void* at, uint64_t size) { touch(at, size, WRITTEN); }
void __tsan_init() {}
void __tsan_func_entry(void*) {}
void __tsan_func_exit() {}

int launch(uint64_t blocks, uint64_t threads, const long long* table, char* buffer,
           uint64_t count, const Range* ranges) {
    first_range = ranges;
    last_range = ranges + count;
    threads_in_block.x = threads;
    switch (setjmp(stop)) {
        case OUT_OF_BOUNDS: return OUT_OF_BOUNDS;
        case MISALIGNED: return MISALIGNED;
    }
    // Backwards, so that a kernel which counts on the order of its blocks is found out.
    for (block_now.x = blocks; block_now.x--;) {
        for (thread_now.x = 0; thread_now.x < threads; thread_now.x++) gather(table, buffer);
    }
    return NONE;
}

}  // extern "C"
