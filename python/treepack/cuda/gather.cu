// Copies many arrays, dense or strided, into one buffer: one thread block for each piece.
// An upload scatters with it too: a target is an offset from the buffer, and may lie outside it.
// It has no includes and no barriers, so the tests can also compile it for the host.
// After a change, `make ptx` writes gather.ptx, which is what runs.

typedef long long i64;

struct Piece {
    i64 source;  // The address of the array's first item.
    i64 target;  // Where the piece goes in the buffer.
    i64 size;    // In bytes, as are the other offsets and strides.
    i64 first;   // Where the piece starts among the array's bytes, taken in C order.
    i64 layout;  // Where the array's layout is in the table, in words; 0 if it is dense.
};

// A layout describes a strided array. Its first word is the rank. The second is the bitwise OR of
// the outer strides and the innermost length, which tells how wide a word can stay aligned. Then
// come the length and the stride of each axis, innermost first. The innermost axis is contiguous.
//
// Returns the offset, from the array's first item, of the byte that has `index` in C order.
__device__ inline i64 locate(const i64* layout, i64 index) {
    i64 offset = 0;
    for (i64 axis = 0; axis < layout[0]; axis++) {
        i64 length = layout[2 + 2 * axis];
        offset += index % length * layout[3 + 2 * axis];
        index /= length;
    }
    return offset;
}

struct alignas(16) Wide {
    i64 low, high;
};

template <typename Word>
__device__ inline void move(const char* source, char* target, i64 size, i64 first,
                            const i64* layout) {
    const i64 width = sizeof(Word);
    for (i64 at = threadIdx.x * width; at < size; at += blockDim.x * width) {
        i64 from = layout ? locate(layout, first + at) : at;
        *(Word*)(target + at) = *(const Word*)(source + from);
    }
}

extern "C" __global__ void gather(const i64* table, char* buffer) {
    const Piece* piece = (const Piece*)table + blockIdx.x;
    const char* source = (const char*)piece->source;
    char* target = buffer + piece->target;
    const i64 size = piece->size, first = piece->first;
    const i64* layout = piece->layout ? table + piece->layout : nullptr;

    // Copy with the widest word that every address, size and stride is a multiple of.
    const i64 steps = (i64)source | (i64)target | size | (layout ? layout[1] : 0);
    if (steps % 16 == 0) {
        move<Wide>(source, target, size, first, layout);
    } else if (steps % 4 == 0) {
        move<int>(source, target, size, first, layout);
    } else if (steps % 2 == 0) {
        move<short>(source, target, size, first, layout);
    } else {
        move<char>(source, target, size, first, layout);
    }
}
