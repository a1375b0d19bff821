"""Uploads under an allocator that torch does not manage."""

import subprocess

from gpu.device import run_python, standin_only

# Like RMM's pool, it reuses a freed block at once on the stream that the block was allocated on.
ALLOCATOR = """
#include <cstddef>
#include <map>
extern "C" int cudaMalloc(void**, size_t);
static std::multimap<std::pair<void*, size_t>, void*> freed;

extern "C" void* allocate(size_t size, int, void* stream) {
    void* block = nullptr;
    if (auto found = freed.extract({stream, size})) return found.mapped();
    cudaMalloc(&block, size);
    return block;
}

extern "C" void release(void* block, size_t size, int, void* stream) {
    freed.insert({{stream, size}, block});
}
"""

STEPS = """
from gpu import STANDIN
import torch, treepack
memory = torch.cuda.memory
memory.change_current_allocator(memory.CUDAPluggableAllocator(sys.argv[1], "allocate", "release"))
frames = [treepack.pack(torch.full([100_000], value)) for value in (1, 2, 3)]
results = [treepack.unpack(frames[0], device="cuda") for _ in frames]
release = STANDIN.hold(0, 3)
for frame, result in zip(frames, results):
    result.copy_(treepack.unpack(frame, device="cuda", non_blocking=True))
release()
print([int(result.cpu()[0]) for result in results])
"""


@standin_only
def test_a_batch_is_not_overwritten_under_a_pluggable_allocator(tmp_path):
    library = tmp_path / "allocator.so"
    command = ["g++", "-std=c++17", "-shared", "-fPIC", "-o", library, "-x", "c++", "-"]
    subprocess.run(command, input=ALLOCATOR, text=True, check=True)
    assert run_python(STEPS, str(library)) == "[1, 2, 3]\n"
