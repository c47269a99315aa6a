// Moves CPU tensors between processes on one host with a single copy: into a shared block, which
// then is the receiver's tensor.
#pragma once

#include "channel/channel.h"
#include "memory/arena.h"
#include "memory/bulk_copy.h"
#include "memory/leases.h"
#include "memory/private_pool.h"

namespace stagewire {

class SharedCarrier final : public Carrier {
 public:
  SharedCarrier(std::shared_ptr<Arena> out, std::shared_ptr<Leases> in,
                std::shared_ptr<PrivatePool> pool)
      : out_(std::move(out)), in_(std::move(in)), pool_(std::move(pool)) {}

  std::optional<uint64_t> send(const Source& source) override;
  Buffer receive(uint64_t ticket, size_t size) override;
  uint64_t undelivered() const override;
  void trim(Time time) override;
  void close() override;

 private:
  const std::shared_ptr<Arena> out_;
  const std::shared_ptr<Leases> in_;
  const std::shared_ptr<PrivatePool> pool_;
  BulkCopier copier_;
  std::atomic<uint64_t> sent_ = 0;
  std::atomic<bool> closed_ = false;
};

}  // namespace stagewire
