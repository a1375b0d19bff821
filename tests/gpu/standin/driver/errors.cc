// The names and descriptions of the errors that the stand-in returns, or that tests inject.
#include "machine.h"

namespace {

struct ErrorText {
    CUresult error;
    const char *name, *description;
};

#define TEXT(name, description) {CUDA_ERROR_##name, "CUDA_ERROR_" #name, description}
const ErrorText ERROR_TEXTS[] = {
    {CUDA_SUCCESS, "CUDA_SUCCESS", "no error"},
    TEXT(INVALID_VALUE, "invalid argument"),
    TEXT(OUT_OF_MEMORY, "out of memory"),
    TEXT(NOT_INITIALIZED, "initialization error"),
    TEXT(NO_DEVICE, "no CUDA-capable device is detected"),
    TEXT(INVALID_DEVICE, "invalid device ordinal"),
    TEXT(INVALID_IMAGE, "device kernel image is invalid"),
    TEXT(INVALID_CONTEXT, "invalid device context"),
    TEXT(INVALID_PTX, "a PTX JIT compilation failed"),
    TEXT(JIT_COMPILER_NOT_FOUND, "PTX JIT compiler library not found"),
    TEXT(UNSUPPORTED_PTX_VERSION, "the PTX is of an unsupported version"),
    TEXT(INVALID_HANDLE, "invalid resource handle"),
    TEXT(NOT_FOUND, "named symbol not found"),
    TEXT(NOT_READY, "device not ready"),
    TEXT(ILLEGAL_STATE, "the operation cannot be performed in the present state"),
    TEXT(CONTEXT_IS_DESTROYED, "context is destroyed"),
    TEXT(HOST_MEMORY_ALREADY_REGISTERED, "part or all of the memory range is already mapped"),
    TEXT(HOST_MEMORY_NOT_REGISTERED, "the pointer is not that of a registered memory region"),
    TEXT(LAUNCH_FAILED, "unspecified launch failure"),
    TEXT(NOT_SUPPORTED, "operation not supported"),
    TEXT(SYSTEM_DRIVER_MISMATCH, "the display driver and the CUDA driver do not match"),
    TEXT(STREAM_CAPTURE_UNSUPPORTED, "operation not permitted when stream is capturing"),
    TEXT(STREAM_CAPTURE_INVALIDATED, "operation failed due to a previous error during capture"),
    TEXT(STREAM_CAPTURE_UNMATCHED, "the capture was not begun in this stream"),
    TEXT(STREAM_CAPTURE_ISOLATION, "dependency created on uncaptured work in another stream"),
    TEXT(STREAM_CAPTURE_IMPLICIT, "the legacy stream would depend on a capturing blocking stream"),
    TEXT(CAPTURED_EVENT, "operation not permitted on an event last recorded in a capture"),
    TEXT(STREAM_CAPTURE_WRONG_THREAD, "the capture was begun on another thread"),
};

CUresult look_up(CUresult error, const char* ErrorText::*field, const char** text) {
    *text = nullptr;
    for (const ErrorText& known : ERROR_TEXTS) {
        if (known.error == error) *text = known.*field;
    }
    return *text ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

}  // namespace

CUresult cuGetErrorName(CUresult error, const char** text) {
    return look_up(error, &ErrorText::name, text);
}

CUresult cuGetErrorString(CUresult error, const char** text) {
    return look_up(error, &ErrorText::description, text);
}
