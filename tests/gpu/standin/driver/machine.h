// What the parts of the stand-in's driver share. One lock guards all of it.
#pragma once

#include <cuda.h>

#include <algorithm>
#include <chrono>
#include <condition_variable>
#include <cstring>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <set>
#include <string>
#include <thread>
#include <vector>

using Address = uintptr_t;
using Time = std::chrono::steady_clock;

const int MAX_DEVICES = 2;

// ---- calls.cc: the frame around each call, faults, counters and settings.

struct Settings {
    int64_t driver_version = CUDA_VERSION;
    // Check and count copies and kernels, but do not run them.
    int64_t skips_work = 0;
};
extern Settings settings;
extern std::mutex machine_lock;

// The counters live as long as the process, so a reference to one may be kept.
int64_t& counter(const std::string& name);

// Records a mistake that a GPU would answer with wrong bytes now and then, or with an error that
// no correct program meets. It fails the test even if the program goes on.
void fault(const std::string& text);

// These two end the call with `error`. A correct program may meet a refusal, but not a misuse.
[[noreturn]] void refuse(CUresult error);
[[noreturn]] void misuse(CUresult error, const std::string& text);

enum class Needs { NOTHING, INIT, CONTEXT };
CUresult run_call(const char* name, int64_t& count, Needs needs, const std::function<void()>& body);

// The body of a driver function.
template <typename Body>
CUresult call(const char* name, Needs needs, Body body) {
    static int64_t& count = (std::lock_guard(machine_lock), counter(name));
    return run_call(name, count, needs, std::ref(body));
}

// The objects of one type that a handle may name. They are never freed, so no handle is used twice.
template <typename Object>
class Handles {
  public:
    Object* add(Object object) { return *live->insert(new Object(std::move(object))).first; }
    void remove(Object* object) { live->erase(&(*this)[object]); }

    Object& operator[](Object* object) const {
        if (!live->count(object)) misuse(CUDA_ERROR_INVALID_HANDLE, "an invalid handle");
        return *object;
    }

  private:
    // Libraries call in while the process exits, so nothing here may have a destructor.
    std::set<Object*>* live = new std::set<Object*>;
};

// ---- contexts.cc

// A device's primary context. There are no others.
struct CUctx_st {
    int device, retains = 0;
};

void require_init();
CUcontext current_context();

// ---- schedule.cc: what is ordered after what, and what races.

// Disjoint ranges of addresses, in order.
using Ranges = std::vector<std::pair<Address, Address>>;
struct Accesses {
    Ranges reads, writes;
};

// For each stream, the number of its latest work that is sure to come first. Work that the host
// has seen finish is left out.
using Clock = std::map<CUstream, uint64_t>;

struct Hold {
    Time::duration limit;
    bool is_released = false;
};

struct Work {
    const char* name;
    std::function<Accesses()> run;
    std::shared_ptr<Hold> hold;
    // Of all work, in the order queued.
    uint64_t number;
    Clock clock;
};

struct FinishedWork {
    const char* name;
    uint64_t number;
    Accesses accesses;
    // The number of the first work that was queued after the host saw this finish.
    uint64_t seen_before = UINT64_MAX;
};

struct Capture {
    CUstreamCaptureMode mode;
    CUstream origin;
    std::thread::id thread;
    std::set<CUstream> streams;
    bool is_invalidated = false;
};

struct CUstream_st {
    CUcontext context;
    // Whether it takes turns with its context's legacy stream.
    bool is_blocking;
    int priority = 0;
    std::shared_ptr<Capture> capture;
    Clock clock;
    uint64_t last_seen = 0;
    std::deque<Work> pending;
    std::deque<FinishedWork> history;
    int polls = 0;
};

CUstream legacy_stream(CUcontext context);
void merge(Clock& into, const Clock& other);
// All that work queued on `stream` now would follow.
Clock predecessors(CUstream stream);
// All work of one context, or of every context.
Clock all_work(CUcontext context = nullptr);
void schedule(CUstream stream, Work work, const Clock& after = {});
// Runs the work of `clock`, and nothing else. The lock is released while a hold lasts.
void run_until(const Clock& clock);
// The same, after which the host knows that the work has finished.
void wait_for(const Clock& clock);
// Whether the work has finished. It does so at last if the host keeps asking.
bool poll(const Clock& clock, int& polls);
void release(Hold& hold);

// ---- streams.cc

CUstream find_stream(CUstream handle);

// ---- capture.cc

// Refuses a call that is "potentially unsafe" if this thread may not make one now.
void require_no_capture();
// Refuses a call that can never be captured, if it touches a stream that is.
void require_no_capture(CUstream stream);
void require_no_capture(CUcontext context);
// Whether work on `stream` goes into a graph.
bool is_captured(CUstream stream);
[[noreturn]] void invalidate(Capture& capture, CUresult error);

// ---- memory.cc

struct Allocation {
    Address start, end;
    CUmemorytype type;
    CUcontext context;
    // Host memory: whether it is the program's own, and whether every context sees it as pinned.
    bool is_registered = false, is_portable = false;
};

// Null for pageable memory.
const Allocation* find_allocation(Address address);
bool is_device_address(Address address);

// The host crashes if it touches device memory, except in the range of one of these.
class Exposed {
  public:
    Exposed(Address start, size_t size);
    Exposed(const Exposed&) = delete;
    ~Exposed();

  private:
    void protect(int access) const;
    Address start;
    size_t size;
};
