// Work runs only when something that is ordered after it is waited for, so a missing wait gives
// wrong bytes every time. One such schedule hides the races that it happens to get right, so each
// work's accesses are also compared with those of all work that it is not ordered after.
#include "machine.h"

namespace {

const int POLLS_UNTIL_DONE = 200;

uint64_t next_number = 1;
// The streams that have pending work or history, or work that the host has not seen finish.
auto& busy_streams = *new std::set<CUstream>;
auto& hold_ended = *new std::condition_variable_any;

uint64_t number_in(const Clock& clock, CUstream stream) {
    auto found = clock.find(stream);
    return found == clock.end() ? 0 : found->second;
}

bool intersect(const Ranges& these, const Ranges& those) {
    for (auto left = these.begin(), right = those.begin();
         left != these.end() && right != those.end();) {
        if (left->first < right->second && right->first < left->second) return true;
        left->second < right->second ? ++left : ++right;
    }
    return false;
}

bool conflict(const Accesses& these, const Accesses& those) {
    return intersect(these.writes, those.writes) || intersect(these.writes, those.reads) ||
           intersect(these.reads, those.writes);
}

void check_for_races(const Work& work, const Accesses& accesses) {
    for (CUstream other : busy_streams) {
        uint64_t ordered = number_in(work.clock, other);
        for (auto past = other->history.rbegin(); past != other->history.rend(); ++past) {
            if (past->number <= ordered || past->seen_before <= work.number) break;
            if (conflict(accesses, past->accesses)) {
                fault(work.name + (" races with " + std::string(past->name)));
            }
        }
    }
}

// The stream of the oldest work of `clock` that has not run. Nothing that it follows is pending.
CUstream next_to_run(const Clock& clock) {
    CUstream next = nullptr;
    for (auto [stream, last] : clock) {
        if (stream->pending.empty() || stream->pending.front().number > last) continue;
        if (!next || stream->pending.front().number < next->pending.front().number) next = stream;
    }
    return next;
}

bool is_held(CUstream stream) {
    auto& hold = stream->pending.front().hold;
    return hold && !hold->is_released;
}

void run_first(CUstream stream) {
    Work work = std::move(stream->pending.front());
    stream->pending.pop_front();
    if (!work.run) return;
    Accesses accesses = work.run();
    check_for_races(work, accesses);
    stream->history.push_back({work.name, work.number, std::move(accesses)});
}

// Drops the history that no pending or future work can race with.
void forget_old_work() {
    uint64_t oldest = next_number;
    for (CUstream stream : busy_streams) {
        if (!stream->pending.empty()) oldest = std::min(oldest, stream->pending.front().number);
    }
    std::erase_if(busy_streams, [&](CUstream stream) {
        auto& history = stream->history;
        while (!history.empty() && history.front().seen_before <= oldest) history.pop_front();
        return history.empty() && stream->last_seen >= number_in(stream->clock, stream);
    });
}

}  // namespace

CUstream legacy_stream(CUcontext context) {
    static CUstream streams[MAX_DEVICES];
    CUstream& stream = streams[context->device];
    return stream ? stream : stream = new CUstream_st{context, true};
}

void merge(Clock& into, const Clock& other) {
    for (auto [stream, number] : other) {
        if (number > stream->last_seen) into[stream] = std::max(into[stream], number);
    }
}

Clock predecessors(CUstream stream) {
    Clock clock;
    merge(clock, stream->clock);
    CUstream legacy = legacy_stream(stream->context);
    if (stream == legacy) {
        for (CUstream other : busy_streams) {
            if (other->is_blocking && other->context == stream->context) merge(clock, other->clock);
        }
    } else if (stream->is_blocking) {
        merge(clock, legacy->clock);
    }
    return clock;
}

Clock all_work(CUcontext context) {
    Clock clock;
    for (CUstream stream : busy_streams) {
        if (!context || stream->context == context) merge(clock, stream->clock);
    }
    return clock;
}

void schedule(CUstream stream, Work work, const Clock& after) {
    if (settings.skips_work) return;
    work.clock = predecessors(stream);
    merge(work.clock, after);
    work.clock[stream] = work.number = next_number++;
    stream->clock = work.clock;
    stream->polls = 0;
    stream->pending.push_back(std::move(work));
    busy_streams.insert(stream);
}

void run_until(const Clock& clock) {
    while (CUstream stream = next_to_run(clock)) {
        if (is_held(stream)) {
            std::shared_ptr<Hold> hold = stream->pending.front().hold;
            hold_ended.wait_for(machine_lock, hold->limit, [&] { return hold->is_released; });
            release(*hold);
        } else {
            run_first(stream);
        }
    }
}

void wait_for(const Clock& awaited) {
    // Another thread may change the original during a hold.
    Clock clock = awaited;
    run_until(clock);
    for (auto [stream, number] : clock) {
        for (auto past = stream->history.rbegin(); past != stream->history.rend(); ++past) {
            if (past->number <= stream->last_seen) break;
            if (past->number <= number) past->seen_before = next_number;
        }
        stream->last_seen = std::max(stream->last_seen, number);
    }
    forget_old_work();
}

bool poll(const Clock& clock, int& polls) {
    bool is_due = ++polls > POLLS_UNTIL_DONE;
    while (CUstream stream = next_to_run(clock)) {
        if (!is_due || is_held(stream)) return false;
        run_first(stream);
    }
    wait_for(clock);
    return true;
}

void release(Hold& hold) {
    hold.is_released = true;
    hold_ended.notify_all();
}
