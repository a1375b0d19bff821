// The frame around each call: the lock, counters, injected errors, faults and the time spent.
#include <fcntl.h>
#include <signal.h>
#include <unistd.h>

#include "machine.h"

Settings settings;
std::mutex machine_lock;

namespace {

// In place of an error: send the process a Ctrl-C, and let the call go on.
const int INTERRUPT = -1;

struct Injection {
    std::string prefix;
    int error;
    int64_t spared, times;
};

auto& counters = *new std::map<std::string, int64_t>;
auto& injections = *new std::vector<Injection>;
thread_local const char* current_call;

void inject_into(const char* name) {
    for (Injection& injection : injections) {
        if (strncmp(name, injection.prefix.c_str(), injection.prefix.size())) continue;
        if (injection.spared-- > 0 || injection.times-- <= 0) continue;
        counter("injected errors")++;
        if (injection.error != INTERRUPT) refuse(CUresult(injection.error));
        raise(SIGINT);
    }
}

}  // namespace

int64_t& counter(const std::string& name) { return counters[name]; }

// To a file, so that the test also learns of the faults of its child processes.
void fault(const std::string& text) {
    int file = open(getenv("TREEPACK_STANDIN_FAULTS"), O_WRONLY | O_APPEND | O_CLOEXEC);
    std::string line = text + "\n";
    if (write(file, line.data(), line.size()) < 0) fprintf(stderr, "CUDA fault: %s", line.c_str());
    close(file);
}

void refuse(CUresult error) { throw error; }

void misuse(CUresult error, const std::string& text) {
    fault(current_call + (": " + text));
    refuse(error);
}

CUresult run_call(const char* name, int64_t& count, Needs needs, const std::function<void()>& body) {
    auto start = Time::now();
    std::lock_guard held(machine_lock);
    static int64_t& nanoseconds = counter("own nanoseconds");
    CUresult result = CUDA_SUCCESS;
    current_call = name;
    count++;
    try {
        if (needs != Needs::NOTHING) require_init();
        if (needs == Needs::CONTEXT) current_context();
        inject_into(name);
        body();
    } catch (CUresult error) {
        result = error;
    }
    nanoseconds += std::chrono::nanoseconds(Time::now() - start).count();
    return result;
}

extern "C" {

CUresult standin_set(const char* name, int64_t value) {
    return call(__func__, Needs::NOTHING, [&] {
        std::map<std::string, int64_t*> named = {
            {"driver version", &settings.driver_version},
            {"skips work", &settings.skips_work},
            {"peak device bytes", &counter("peak device bytes")},
        };
        *named.at(name) = value;
    });
}

CUresult standin_counters(char* text, size_t capacity) {
    return call(__func__, Needs::NOTHING, [&] {
        std::string lines;
        for (auto& [name, count] : counters) lines += name + "=" + std::to_string(count) + "\n";
        snprintf(text, capacity, "%s", lines.c_str());
    });
}

CUresult standin_inject(const char* prefix, int error, int64_t spared, int64_t times) {
    return call(__func__, Needs::NOTHING, [&] {
        injections.push_back({prefix, error, spared, times});
    });
}

CUresult standin_end_injection() {
    return call(__func__, Needs::NOTHING, [&] { injections.pop_back(); });
}

// Every function of CUDA that is not written out here ends in this one.
CUresult standin_not_modelled(const char* name) {
    fault(name + std::string(" is not modelled"));
    return CUDA_ERROR_NOT_SUPPORTED;
}

}  // extern "C"
