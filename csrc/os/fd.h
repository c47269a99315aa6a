// Owned descriptors, and the kernel objects that the transport waits on.
#pragma once

#include <sys/epoll.h>

#include <cerrno>
#include <cstdint>
#include <span>
#include <system_error>
#include <utility>

#include "os/clock.h"
#include "os/fork.h"

namespace stagewire {

template <class Result>
Result checked(Result result, const char* call) {
  if (result < 0) throw std::system_error(errno, std::generic_category(), call);
  return result;
}

// Closed on destruction, and in every forked child.
class Fd {
 public:
  explicit Fd(int fd) : fd_(fd) { close_in_children(fd); }
  Fd(Fd&& other) noexcept : fd_(std::exchange(other.fd_, -1)), born_(other.born_) {}
  ~Fd() {
    if (fd_ >= 0 && !born_.inherited()) close_here(fd_);
  }
  static Fd duplicate(int fd);
  int get() const { return fd_; }

 private:
  int fd_;
  Birthplace born_;
};

// An eventfd. An edge-triggered watcher sees every ring without having to clear it.
class Bell {
 public:
  Bell();
  explicit Bell(Fd fd) : fd_(std::move(fd)) {}
  void ring() const;
  void clear() const;
  int fd() const { return fd_.get(); }

 private:
  Fd fd_;
};

class Epoll {
 public:
  Epoll();
  void add(int fd, uint32_t events, uint64_t key) const;
  // These two ignore a descriptor that has already been removed.
  void modify(int fd, uint32_t events, uint64_t key) const;
  void remove(int fd) const;
  std::span<epoll_event> wait(std::span<epoll_event> room, bool block) const;

 private:
  Fd fd_;
};

}  // namespace stagewire
