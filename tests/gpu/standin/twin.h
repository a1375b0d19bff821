// What CUDA gives a kernel, for a host compiler. Calls, so that they do not count as accesses.
#define __global__
#define __device__

struct Index {
    unsigned x;
};
Index thread_index(), block_index(), block_size();

#define threadIdx thread_index()
#define blockIdx block_index()
#define blockDim block_size()
