// What Python cannot observe in a kernel's process: operators on every thread, and faults on guarded memory.

#include <ATen/record_function.h>
#include <signal.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <list>
#include <mutex>
#include <string>

namespace at {
bool in_parallel_region();  // Declared here because ATen/Parallel.h takes seconds to compile.
}

namespace {

// Every distinct chain of nested operators, as a tree.
struct Node {
    std::string name, overload;
    std::list<Node> children;
};

struct Frame : at::ObserverContext {
    Node* outer = nullptr;
};

Node root;
std::mutex tree_lock;
std::atomic<bool> watching{false};
thread_local Node* current = nullptr;
// The operator whose parallel loop is running: what its worker threads dispatch belongs to it.
std::atomic<Node*> spawner{nullptr};

std::unique_ptr<at::ObserverContext> enter(const at::RecordFunction& call) {
    if (!watching) return nullptr;
    const bool script = call.scope() == at::RecordScope::TORCHSCRIPT_FUNCTION;
    const char *name = script ? "TorchScript" : call.name(), *overload = script ? "" : call.overload_name();
    const bool worker = at::in_parallel_region();
    Node* parent = current ? current : worker ? spawner.load() : nullptr;
    auto frame = std::make_unique<Frame>();
    frame->outer = current;
    std::lock_guard<std::mutex> held(tree_lock);
    auto& known = (parent ? parent : &root)->children;
    auto found = std::find_if(known.begin(), known.end(), [&](Node& n) { return n.name == name && n.overload == overload; });
    current = found != known.end() ? &*found : &known.emplace_back(Node{name, overload, {}});
    if (!worker) spawner = current;
    return frame;
}

void leave(const at::RecordFunction&, at::ObserverContext* frame) {
    if (!frame) return;
    current = static_cast<Frame*>(frame)->outer;
    if (!at::in_parallel_region()) spawner = current;
}

void list_chains(const Node& node, const std::string& above, std::string& text) {
    for (const Node& child : node.children) {
        const std::string chain = above + child.name + (child.overload.empty() ? "" : "." + child.overload);
        if (child.children.empty()) text += chain + "\n";
        list_chains(child, chain + "\t", text);
    }
}

constexpr int MOST_FAULTS = 64;
std::atomic<int> fault_count{0};
void* faults[MOST_FAULTS];
struct sigaction usual_segv, usual_bus;
uintptr_t page_bytes;

// Notes the address and opens the page, so that the kernel carries on and the report can say what it touched.
void on_fault(int number, siginfo_t* info, void*) {
    void* page = reinterpret_cast<void*>(reinterpret_cast<uintptr_t>(info->si_addr) & -page_bytes);
    const int index = fault_count++;
    if (index < MOST_FAULTS) faults[index] = info->si_addr;
    const bool is_protection = info->si_code == (number == SIGSEGV ? SEGV_ACCERR : BUS_ADRALN);
    if (!is_protection || index > 1 << 22 || mprotect(page, page_bytes, PROT_READ | PROT_WRITE)) {
        signal(number, SIG_DFL);
        raise(number);
    }
}

}  // namespace

extern "C" void install() {
    using Scope = at::RecordScope;
    at::addGlobalCallback(at::RecordFunctionCallback(enter, leave)
                              .scopes({Scope::FUNCTION, Scope::BACKWARD_FUNCTION, Scope::TORCHSCRIPT_FUNCTION}));
}

extern "C" void watch(bool on) { watching = on; }

// One chain on each line, outermost first, with tabs between.
extern "C" const char* chains() {
    static std::string text;
    std::lock_guard<std::mutex> held(tree_lock);
    text.clear();
    list_chains(root, "", text);
    return text.c_str();
}

extern "C" void trap_faults(bool on) {
    struct sigaction action = {};
    action.sa_sigaction = on_fault;
    action.sa_flags = SA_SIGINFO;
    page_bytes = sysconf(_SC_PAGESIZE);
    sigaction(SIGSEGV, on ? &action : &usual_segv, on ? &usual_segv : nullptr);
    sigaction(SIGBUS, on ? &action : &usual_bus, on ? &usual_bus : nullptr);
}

extern "C" int take_faults(void** into) {
    const int count = std::min(fault_count.exchange(0), MOST_FAULTS);
    std::copy(faults, faults + count, into);
    return count;
}
