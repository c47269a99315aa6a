#include "os/fd.h"

#include <fcntl.h>
#include <sys/eventfd.h>

namespace stagewire {

Fd Fd::duplicate(int fd) { return Fd(checked(fcntl(fd, F_DUPFD_CLOEXEC, 0), "dup")); }

Bell::Bell() : fd_(checked(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK), "eventfd")) {}

void Bell::ring() const { eventfd_write(fd(), 1); }

void Bell::clear() const {
  eventfd_t rings;
  eventfd_read(fd(), &rings);
}

Epoll::Epoll() : fd_(checked(epoll_create1(EPOLL_CLOEXEC), "epoll_create1")) {}

void Epoll::add(int fd, uint32_t events, uint64_t key) const {
  epoll_event event{events, {.u64 = key}};
  checked(epoll_ctl(fd_.get(), EPOLL_CTL_ADD, fd, &event), "epoll_ctl");
}

void Epoll::modify(int fd, uint32_t events, uint64_t key) const {
  epoll_event event{events, {.u64 = key}};
  epoll_ctl(fd_.get(), EPOLL_CTL_MOD, fd, &event);
}

void Epoll::remove(int fd) const { epoll_ctl(fd_.get(), EPOLL_CTL_DEL, fd, nullptr); }

std::span<epoll_event> Epoll::wait(std::span<epoll_event> room, bool block) const {
  const int count = epoll_wait(fd_.get(), room.data(), int(room.size()), block ? -1 : 0);
  return room.first(size_t(std::max(count, 0)));
}

}  // namespace stagewire
