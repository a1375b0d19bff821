// Streams and events.
#include "machine.h"

struct CUevent_st {
    CUcontext context;
    Clock clock;
    // Set if it was last recorded in a capture.
    std::shared_ptr<Capture> capture;
    int polls = 0;
};

namespace {

// Of the priorities. The lowest is 0.
const int HIGHEST = -5;

Handles<CUstream_st> streams;
Handles<CUevent_st> events;
auto& holds = *new std::vector<std::shared_ptr<Hold>>;

bool is_special(CUstream handle) { return handle <= CU_STREAM_PER_THREAD; }

// Checks that the host may ask about the stream's work, and returns that work.
Clock awaited_work(CUstream stream) {
    require_no_capture(stream);
    require_no_capture();
    return stream == legacy_stream(stream->context) ? predecessors(stream) : stream->clock;
}

Clock awaited_work(const CUevent_st& event) {
    if (event.capture) invalidate(*event.capture, CUDA_ERROR_CAPTURED_EVENT);
    require_no_capture();
    return event.clock;
}

}  // namespace

CUstream find_stream(CUstream handle) {
    if (!is_special(handle)) return &streams[handle];
    CUcontext context = current_context();
    if (handle != CU_STREAM_PER_THREAD) return legacy_stream(context);
    thread_local CUstream own_streams[MAX_DEVICES];
    CUstream& stream = own_streams[context->device];
    return stream ? stream : stream = new CUstream_st{context, true};
}

CUresult cuStreamCreateWithPriority(CUstream* stream, unsigned flags, int priority) {
    return call(__func__, Needs::CONTEXT, [&] {
        if (flags > CU_STREAM_NON_BLOCKING) misuse(CUDA_ERROR_INVALID_VALUE, "flags");
        bool is_blocking = flags != CU_STREAM_NON_BLOCKING;
        *stream = streams.add({current_context(), is_blocking, std::clamp(priority, HIGHEST, 0)});
    });
}

CUresult cuStreamCreate(CUstream* stream, unsigned flags) {
    return cuStreamCreateWithPriority(stream, flags, 0);
}

// Its queued work still runs.
CUresult cuStreamDestroy(CUstream stream) {
    return call(__func__, Needs::CONTEXT, [&] { streams.remove(stream); });
}

CUresult cuCtxGetStreamPriorityRange(int* least, int* greatest) {
    return call(__func__, Needs::CONTEXT, [&] {
        if (least) *least = 0;
        if (greatest) *greatest = HIGHEST;
    });
}

CUresult cuStreamGetPriority(CUstream stream, int* priority) {
    return call(__func__, Needs::CONTEXT, [&] { *priority = find_stream(stream)->priority; });
}

CUresult cuStreamGetFlags(CUstream stream, unsigned* flags) {
    return call(__func__, Needs::CONTEXT, [&] { *flags = !find_stream(stream)->is_blocking; });
}

CUresult cuStreamGetCtx(CUstream stream, CUcontext* context) {
    return call(__func__, Needs::INIT, [&] { *context = find_stream(stream)->context; });
}

CUresult cuStreamSynchronize(CUstream stream) {
    return call(__func__, Needs::CONTEXT, [&] {
        counter("waits")++;
        wait_for(awaited_work(find_stream(stream)));
    });
}

CUresult cuStreamQuery(CUstream handle) {
    return call(__func__, Needs::CONTEXT, [&] {
        CUstream stream = find_stream(handle);
        if (!poll(awaited_work(stream), stream->polls)) refuse(CUDA_ERROR_NOT_READY);
    });
}

// The event may be of another context.
CUresult cuStreamWaitEvent(CUstream handle, CUevent event, unsigned flags) {
    return call(__func__, Needs::CONTEXT, [&] {
        if (flags) misuse(CUDA_ERROR_INVALID_VALUE, "flags");
        CUstream stream = find_stream(handle);
        if (auto capture = events[event].capture) {
            if (capture->streams.empty()) refuse(CUDA_ERROR_CAPTURED_EVENT);
            stream->capture = capture;
            capture->streams.insert(stream);
        } else if (!is_captured(stream)) {
            schedule(stream, {"wait"}, event->clock);
        } else if (!event->clock.empty()) {
            invalidate(*stream->capture, CUDA_ERROR_STREAM_CAPTURE_ISOLATION);
        }
    });
}

CUresult cuEventCreate(CUevent* event, unsigned flags) {
    return call(__func__, Needs::CONTEXT, [&] {
        unsigned modelled = CU_EVENT_BLOCKING_SYNC | CU_EVENT_DISABLE_TIMING;
        if (flags & ~modelled) misuse(CUDA_ERROR_INVALID_VALUE, "flags");
        counter("live events")++;
        *event = events.add({current_context()});
    });
}

CUresult cuEventDestroy(CUevent event) {
    return call(__func__, Needs::CONTEXT, [&] {
        events.remove(event);
        counter("live events")--;
        *event = {};
    });
}

CUresult cuEventRecord(CUevent event, CUstream handle) {
    return call(__func__, Needs::CONTEXT, [&] {
        CUstream stream = find_stream(handle);
        if (events[event].context != stream->context) {
            misuse(CUDA_ERROR_INVALID_HANDLE, "the event and the stream are of different contexts");
        }
        if (!is_captured(stream)) schedule(stream, {"event"});
        *event = {event->context, stream->clock, stream->capture};
    });
}

CUresult cuEventSynchronize(CUevent event) {
    return call(__func__, Needs::CONTEXT, [&] {
        counter("waits")++;
        wait_for(awaited_work(events[event]));
    });
}

CUresult cuEventQuery(CUevent event) {
    return call(__func__, Needs::CONTEXT, [&] {
        if (!poll(awaited_work(events[event]), event->polls)) refuse(CUDA_ERROR_NOT_READY);
    });
}

extern "C" {

// Later work on the stream runs only after `standin_release`, or a wait of `seconds`.
CUresult standin_hold(CUstream stream, double seconds, size_t* number) {
    return call(__func__, Needs::INIT, [&] {
        auto limit = std::chrono::duration<double>(seconds);
        *number = holds.size();
        holds.emplace_back(new Hold{std::chrono::duration_cast<Time::duration>(limit), !seconds});
        schedule(find_stream(stream), {"hold", nullptr, holds.back()});
    });
}

CUresult standin_release(size_t number) {
    return call(__func__, Needs::INIT, [&] { release(*holds.at(number)); });
}

CUresult standin_wait_for_all() {
    return call(__func__, Needs::NOTHING, [&] { wait_for(all_work()); });
}

}  // extern "C"
