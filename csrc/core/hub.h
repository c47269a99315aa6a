// What the links of one endpoint share. Links keep it alive, since Python may keep a link longer
// than its endpoint.
#pragma once

#include "core/alarm.h"
#include "core/scheduler.h"
#include "memory/private_pool.h"

namespace stagewire {

struct Hub {
  // Links are known to `epoll` by keys above this one.
  static constexpr uint64_t kBellKey = 0;

  explicit Hub(size_t handlers) : scheduler(handlers, alarm, leader_bell) {
    epoll.add(leader_bell.fd(), EPOLLIN | EPOLLET, kBellKey);
  }

  const Birthplace born;
  const Epoll epoll;
  const Bell leader_bell;
  Alarm alarm;
  Scheduler scheduler;
  const std::shared_ptr<PrivatePool> pool = std::make_shared<PrivatePool>();
};

}  // namespace stagewire
