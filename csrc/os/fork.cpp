#include "os/fork.h"

#include <pthread.h>
#include <unistd.h>

#include <unordered_set>
#include <vector>

namespace stagewire {
namespace {

unsigned generation = 0;

struct State {
  std::mutex mutex;
  std::unordered_set<int> descriptors;
  std::vector<void (*)()> before, in_parent;
};

// Never destroyed: tensors are freed until the very end of the process.
State& state = *new State;

void before_fork() {
  state.mutex.lock();
  for (auto hook : state.before) hook();
}

void after_fork_in_parent() {
  for (auto hook : state.in_parent) hook();
  state.mutex.unlock();
}

void after_fork_in_child() {
  ++generation;
  for (int fd : state.descriptors) ::close(fd);
  state.descriptors.clear();
  state.mutex.unlock();
}

[[maybe_unused]] const int registered =
    pthread_atfork(before_fork, after_fork_in_parent, after_fork_in_child);

}  // namespace

std::mutex& fork_mutex() { return state.mutex; }

void on_fork(void (*before)(), void (*in_parent)()) {
  std::lock_guard lock(state.mutex);
  state.before.push_back(before);
  state.in_parent.push_back(in_parent);
}

void close_in_children(int fd) {
  std::lock_guard lock(state.mutex);
  state.descriptors.insert(fd);
}

void close_here(int fd) {
  std::lock_guard lock(state.mutex);
  state.descriptors.erase(fd);
  ::close(fd);
}

Birthplace::Birthplace() : generation_(generation) {}

bool Birthplace::inherited() const { return generation_ != generation; }

}  // namespace stagewire
