// Graph capture: which calls it forbids. Captured work is dropped, so no graph can be launched.
#include "machine.h"

namespace {

auto& captures = *new std::set<std::shared_ptr<Capture>>;
thread_local CUstreamCaptureMode thread_mode = CU_STREAM_CAPTURE_MODE_GLOBAL;

bool forbids_unsafe_calls(const Capture& capture) {
    if (thread_mode == CU_STREAM_CAPTURE_MODE_RELAXED) return false;
    if (capture.thread == std::this_thread::get_id()) {
        return capture.mode != CU_STREAM_CAPTURE_MODE_RELAXED;
    }
    return thread_mode == CU_STREAM_CAPTURE_MODE_GLOBAL &&
           capture.mode == CU_STREAM_CAPTURE_MODE_GLOBAL;
}

// The capture that `stream` would depend on because it is the legacy stream, if any.
Capture* implicit_capture(CUstream stream) {
    if (stream != legacy_stream(stream->context)) return nullptr;
    for (auto& capture : captures) {
        for (CUstream other : capture->streams) {
            if (other->is_blocking && other->context == stream->context) return capture.get();
        }
    }
    return nullptr;
}

}  // namespace

void invalidate(Capture& capture, CUresult error) {
    capture.is_invalidated = true;
    refuse(error);
}

void require_no_capture() {
    for (auto& capture : captures) {
        if (forbids_unsafe_calls(*capture)) {
            invalidate(*capture, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
        }
    }
}

void require_no_capture(CUstream stream) {
    if (is_captured(stream)) invalidate(*stream->capture, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
}

void require_no_capture(CUcontext context) {
    for (auto& capture : captures) {
        if (capture->origin->context == context) require_no_capture(capture->origin);
    }
}

bool is_captured(CUstream stream) {
    if (Capture* capture = implicit_capture(stream)) {
        invalidate(*capture, CUDA_ERROR_STREAM_CAPTURE_IMPLICIT);
    }
    if (stream->capture && stream->capture->is_invalidated) {
        refuse(CUDA_ERROR_STREAM_CAPTURE_INVALIDATED);
    }
    return bool(stream->capture);
}

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode* mode) {
    return call(__func__, Needs::INIT, [&] {
        if (unsigned(*mode) > CU_STREAM_CAPTURE_MODE_RELAXED) {
            misuse(CUDA_ERROR_INVALID_VALUE, "no such mode");
        }
        std::swap(*mode, thread_mode);
    });
}

CUresult cuStreamBeginCapture(CUstream handle, CUstreamCaptureMode mode) {
    return call(__func__, Needs::CONTEXT, [&] {
        CUstream stream = find_stream(handle);
        if (stream == legacy_stream(stream->context)) refuse(CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
        if (stream->capture) refuse(CUDA_ERROR_ILLEGAL_STATE);
        stream->capture.reset(new Capture{mode, stream, std::this_thread::get_id(), {stream}});
        captures.insert(stream->capture);
    });
}

CUresult cuStreamEndCapture(CUstream handle, CUgraph* graph) {
    return call(__func__, Needs::CONTEXT, [&] {
        CUstream stream = find_stream(handle);
        std::shared_ptr<Capture> capture = stream->capture;
        *graph = nullptr;
        if (!capture) refuse(CUDA_ERROR_ILLEGAL_STATE);
        if (capture->origin != stream) refuse(CUDA_ERROR_STREAM_CAPTURE_UNMATCHED);
        bool is_relaxed = capture->mode == CU_STREAM_CAPTURE_MODE_RELAXED;
        if (!is_relaxed && capture->thread != std::this_thread::get_id()) {
            refuse(CUDA_ERROR_STREAM_CAPTURE_WRONG_THREAD);
        }
        for (CUstream member : capture->streams) member->capture.reset();
        capture->streams.clear();
        captures.erase(capture);
        if (capture->is_invalidated) refuse(CUDA_ERROR_STREAM_CAPTURE_INVALIDATED);
        // Nothing looks inside a graph.
        *graph = CUgraph(stream);
    });
}

CUresult cuStreamIsCapturing(CUstream handle, CUstreamCaptureStatus* status) {
    return call(__func__, Needs::CONTEXT, [&] {
        CUstream stream = find_stream(handle);
        if (implicit_capture(stream)) refuse(CUDA_ERROR_STREAM_CAPTURE_IMPLICIT);
        *status = !stream->capture                  ? CU_STREAM_CAPTURE_STATUS_NONE
                  : stream->capture->is_invalidated ? CU_STREAM_CAPTURE_STATUS_INVALIDATED
                                                    : CU_STREAM_CAPTURE_STATUS_ACTIVE;
    });
}
