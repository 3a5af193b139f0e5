// NCCL between the processes of one container. A message is a file, so a send never waits.
// Within a group, receives wait for its end: one thread may be several ranks.

// nccl.h includes CUDA's small float types, which need a header that torch's wheels lack.
#define __CUDA_BF16_H__
#define __CUDA_FP16_H__
#define __CUDA_FP8_H__

#include <c10/util/BFloat16.h>
#include <c10/util/Half.h>
#include <nccl.h>
#include <unistd.h>

#include <cstring>
#include <filesystem>
#include <fstream>
#include <functional>
#include <random>
#include <utility>

#include "settings.h"

struct ncclComm {
  std::string id;
  int rank, size;
  std::vector<long> sent = std::vector<long>(size), received = std::vector<long>(size);
};

namespace {

using Bytes = std::string;
// One of a collective's messages. Both sides must agree on its operation and its size.
struct Message {
  const char *operation;
  size_t count;
  ncclDataType_t type;
};

thread_local int open_groups = 0;
thread_local std::vector<std::function<void()>> receives;
thread_local std::string last_error;

template <typename Visitor>
auto with_type(ncclDataType_t type, Visitor visit) {
  switch (type) {
    case ncclInt8: return visit(int8_t{});
    case ncclUint8: return visit(uint8_t{});
    case ncclInt32: return visit(int32_t{});
    case ncclInt64: return visit(int64_t{});
    case ncclFloat16: return visit(c10::Half{});
    case ncclBfloat16: return visit(c10::BFloat16{});
    case ncclFloat32: return visit(float{});
    case ncclFloat64: return visit(double{});
    default: throw std::runtime_error("the simulator lacks this data type");
  }
}

size_t bytes_of(Message message) {
  return message.count * with_type(message.type, [](auto value) { return sizeof value; });
}

std::string heading_of(Message message) {
  return message.operation + (" of " + std::to_string(bytes_of(message))) + " bytes";
}

std::string mailbox(ncclComm_t comm, int from, int to, long number) {
  std::ostringstream path;
  path << "/tmp/nccl-" << comm->id << '-' << from << '-' << to << '-' << number;
  return path.str();
}

void send(ncclComm_t comm, int peer, Message message, const void *buffer, int piece = 0) {
  const auto path = mailbox(comm, comm->rank, peer, comm->sent[peer]++);
  const size_t bytes = bytes_of(message);
  (std::ofstream(path + ".part") << heading_of(message) << '\n')
      .write(static_cast<const char *>(buffer) + piece * bytes, bytes);
  std::filesystem::rename(path + ".part", path);
}

Bytes wait_for(ncclComm_t comm, int peer, Message message) {
  const auto path = mailbox(comm, peer, comm->rank, comm->received[peer]++);
  while (!std::filesystem::exists(path)) usleep(1000);
  std::ifstream file(path);
  std::filesystem::remove(path);
  std::string heading;
  std::getline(file, heading);
  // The real NCCL would hang, or return garbage.
  if (heading != heading_of(message))
    throw std::runtime_error("this rank calls " + heading_of(message) + ", and another " + heading);
  Bytes content(bytes_of(message), 0);
  file.read(content.data(), content.size());
  return content;
}

void receive(ncclComm_t comm, int peer, Message message, void *buffer, int piece = 0) {
  receives.push_back([=] {
    const auto content = wait_for(comm, peer, message);
    content.copy(static_cast<char *>(buffer) + piece * content.size(), content.size());
  });
}

template <typename T>
T combine(ncclRedOp_t op, T one, T other) {
  switch (op) {
    case ncclSum: case ncclAvg: return one + other;
    case ncclMax: return std::max(one, other);
    case ncclMin: return std::min(one, other);
    default: throw std::runtime_error("the simulator lacks this reduction");
  }
}

void reduce_from_all(ncclComm_t comm, Message message, ncclRedOp_t op, void *buffer) {
  receive(comm, 0, message, buffer);
  receives.push_back([=] {
    with_type(message.type, [&]<typename T>(T) {
      T *totals = static_cast<T *>(buffer);
      for (int peer = 1; peer < comm->size; ++peer) {
        const auto content = wait_for(comm, peer, message);
        const T *values = reinterpret_cast<const T *>(content.data());
        for (size_t i = 0; i < message.count; ++i) totals[i] = combine(op, totals[i], values[i]);
      }
      for (size_t i = 0; op == ncclAvg && i < message.count; ++i) totals[i] /= T(comm->size);
    });
  });
}

ncclResult_t finish() {
  if (open_groups) return ncclSuccess;
  try {
    for (const auto &each : std::exchange(receives, {})) each();
  } catch (const std::runtime_error &error) {
    last_error = error.what();
    return ncclInvalidUsage;
  }
  return ncclSuccess;
}

// Every rank hears from every other, which is where NCCL finds two of them on one GPU.
ncclResult_t join(ncclComm_t *made, int size, ncclUniqueId id, int rank, int gpu) {
  const ncclComm_t comm = *made = new ncclComm{id.internal, rank, size};
  const Message greeting{"init", 1, ncclInt32};
  for (int peer = 0; peer < size; ++peer) {
    send(comm, peer, greeting, &gpu);
    receives.push_back([=] {
      if (!std::memcmp(wait_for(comm, peer, greeting).data(), &gpu, sizeof gpu) && peer != rank)
        throw std::runtime_error("Duplicate GPU detected");
    });
  }
  return finish();
}

}  // namespace

ncclResult_t ncclGetUniqueId(ncclUniqueId *id) {
  std::random_device random;
  *id = {};
  std::snprintf(id->internal, sizeof id->internal, "%08x%08x", random(), random());
  return ncclSuccess;
}

ncclResult_t ncclCommInitRank(ncclComm_t *comm, int size, ncclUniqueId id, int rank) {
  return join(comm, size, id, rank, current_gpu());
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t *comm, int size, ncclUniqueId id, int rank,
                                    ncclConfig_t *) {
  return ncclCommInitRank(comm, size, id, rank);
}

ncclResult_t ncclCommInitAll(ncclComm_t *comms, int size, const int *devices) {
  ncclUniqueId id;
  ncclGetUniqueId(&id);
  ncclGroupStart();
  for (int rank = 0; rank < size; ++rank) join(comms + rank, size, id, rank, devices[rank]);
  return ncclGroupEnd();
}

ncclResult_t ncclCommCount(ncclComm_t comm, int *size) { return *size = comm->size, ncclSuccess; }
ncclResult_t ncclCommUserRank(ncclComm_t comm, int *rank) { return *rank = comm->rank, ncclSuccess; }
ncclResult_t ncclCommGetAsyncError(ncclComm_t, ncclResult_t *error) { return *error = ncclSuccess; }
const char *ncclGetLastError(ncclComm_t) { return last_error.c_str(); }

ncclResult_t ncclGroupStart() {
  ++open_groups;
  return ncclSuccess;
}

ncclResult_t ncclGroupEnd() {
  --open_groups;
  return finish();
}

ncclResult_t ncclSend(const void *from, size_t count, ncclDataType_t type, int peer,
                      ncclComm_t comm, cudaStream_t) {
  send(comm, peer, {"send", count, type}, from);
  return ncclSuccess;
}

ncclResult_t ncclRecv(void *to, size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
                      cudaStream_t) {
  receive(comm, peer, {"send", count, type}, to);
  return finish();
}

ncclResult_t ncclBroadcast(const void *from, void *to, size_t count, ncclDataType_t type, int root,
                           ncclComm_t comm, cudaStream_t) {
  const Message message{"broadcast", count, type};
  for (int peer = 0; comm->rank == root && peer < comm->size; ++peer) send(comm, peer, message, from);
  receive(comm, root, message, to);
  return finish();
}

ncclResult_t ncclBcast(void *buffer, size_t count, ncclDataType_t type, int root, ncclComm_t comm,
                       cudaStream_t stream) {
  return ncclBroadcast(buffer, buffer, count, type, root, comm, stream);
}

ncclResult_t ncclReduce(const void *from, void *to, size_t count, ncclDataType_t type,
                        ncclRedOp_t op, int root, ncclComm_t comm, cudaStream_t) {
  const Message message{"reduce", count, type};
  send(comm, root, message, from);
  if (comm->rank == root) reduce_from_all(comm, message, op, to);
  return finish();
}

ncclResult_t ncclAllReduce(const void *from, void *to, size_t count, ncclDataType_t type,
                           ncclRedOp_t op, ncclComm_t comm, cudaStream_t) {
  const Message message{"all_reduce", count, type};
  for (int peer = 0; peer < comm->size; ++peer) send(comm, peer, message, from);
  reduce_from_all(comm, message, op, to);
  return finish();
}

ncclResult_t ncclReduceScatter(const void *from, void *to, size_t count, ncclDataType_t type,
                               ncclRedOp_t op, ncclComm_t comm, cudaStream_t) {
  const Message message{"reduce_scatter", count, type};
  for (int peer = 0; peer < comm->size; ++peer) send(comm, peer, message, from, peer);
  reduce_from_all(comm, message, op, to);
  return finish();
}

ncclResult_t ncclAllGather(const void *from, void *to, size_t count, ncclDataType_t type,
                           ncclComm_t comm, cudaStream_t) {
  const Message message{"all_gather", count, type};
  for (int peer = 0; peer < comm->size; ++peer) {
    send(comm, peer, message, from);
    receive(comm, peer, message, to, peer);
  }
  return finish();
}

ncclResult_t ncclAlltoAll(const void *from, void *to, size_t count, ncclDataType_t type,
                          ncclComm_t comm, cudaStream_t) {
  const Message message{"all_to_all", count, type};
  for (int peer = 0; peer < comm->size; ++peer) {
    send(comm, peer, message, from, peer);
    receive(comm, peer, message, to, peer);
  }
  return finish();
}
