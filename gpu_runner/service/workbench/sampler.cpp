// Records where the process's threads are, each time that the profiling timer fires.
#include <dlfcn.h>
#include <signal.h>
#include <sys/time.h>
#include <ucontext.h>

#include <algorithm>
#include <atomic>
#include <cstdint>

namespace {
constexpr int MOST_SAMPLES = 1 << 16;
uintptr_t samples[MOST_SAMPLES];
std::atomic<int> taken;

void on_tick(int, siginfo_t*, void* interrupted) {
    const mcontext_t& registers = static_cast<ucontext_t*>(interrupted)->uc_mcontext;
    const int place = taken++;
    if (place >= MOST_SAMPLES) return;
#if defined(__x86_64__)
    samples[place] = registers.gregs[REG_RIP];
#else
    samples[place] = registers.pc;
#endif
}

void tick_every(int microseconds) {
    const itimerval timer = {{0, microseconds}, {0, microseconds}};
    setitimer(ITIMER_PROF, &timer, nullptr);
}
}  // namespace

extern "C" void start() {
    struct sigaction action = {};
    action.sa_sigaction = on_tick;
    action.sa_flags = SA_SIGINFO | SA_RESTART;
    sigaction(SIGPROF, &action, nullptr);
    tick_every(1000);
}

extern "C" int stop() {
    tick_every(0);
    return std::min(taken.load(), MOST_SAMPLES);
}

// Returns the file that a sample's instruction came from, and sets its address within that file.
extern "C" const char* locate(int sample, uintptr_t* address) {
    Dl_info found;
    if (!dladdr(reinterpret_cast<void*>(samples[sample]), &found)) return "";
    *address = samples[sample] - reinterpret_cast<uintptr_t>(found.dli_fbase);
    return found.dli_fname;
}
