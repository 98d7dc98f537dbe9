// The part of NCCL that torch calls. Each message is a file.
//
// A rank sends when it is called, so that no peer depends on when it next waits. What it receives
// is queued on the stream, and held back like a copy.

#include <sys/random.h>
#include <unistd.h>

#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <fstream>
#include <memory>
#include <string>
#include <vector>

#include "streams.h"

namespace {

// The values of nccl.h, which cannot be included without CUDA's compiler.
enum Type { kInt8, kUint8, kInt32, kUint32, kInt64, kUint64, kHalf, kFloat, kDouble, kBfloat16 };
enum Operation { kSum, kProduct, kMax, kMin, kAverage };
constexpr size_t kBytes[] = {1, 1, 4, 4, 8, 8, 2, 4, 8, 2, 1, 1};
constexpr int kSuccess = 0, kInvalidArgument = 4, kNoColor = -1;

struct UniqueId {
  char text[128];
};

struct Communicator {
  Communicator(std::string id, int size, int rank)
      : id(id), size(size), rank(rank), sent(size), received(size) {}

  std::string path(int from, int to, long number) const {
    return std::string(getenv("TK_SIMULATED_GPUS")) + "/" + id + "-" + std::to_string(from) + "-" +
           std::to_string(to) + "-" + std::to_string(number);
  }

  std::string id;
  int size, rank, splits = 0;
  bool aborted = false;
  std::vector<long> sent, received;
};

// Within a group, all sends come before any receive: else two ranks would wait for each other.
thread_local int group_depth = 0;
thread_local std::vector<std::pair<Stream*, Work>> grouped;

void post(Communicator* comm, int peer, const void* data, size_t size) {
  std::string path = comm->path(comm->rank, peer, comm->sent[peer]++), partial = path + ".partial";
  std::ofstream(partial, std::ios::binary).write(static_cast<const char*>(data), size);
  rename(partial.c_str(), path.c_str());
}

// The work that takes the peer's next message.
Work take(Communicator* comm, int peer, void* to, size_t size) {
  return [=, path = comm->path(peer, comm->rank, comm->received[peer]++)] {
    std::ifstream file(path, std::ios::binary | std::ios::ate);
    if (!file) return comm->aborted;
    if (size_t(file.tellg()) != size) {
      fprintf(stderr, "simulated GPUs: rank %d expects %zu bytes, but rank %d sent %zu\n",
              comm->rank, size, peer, size_t(file.tellg()));
      abort();
    }
    file.seekg(0).read(static_cast<char*>(to), size);
    unlink(path.c_str());
    return true;
  };
}

// One call on one stream.
struct Call {
  Call(Communicator* comm, void* handle)
      : lock(global_mutex()), comm(comm), stream(stream_of(handle)) {}

  void send(int peer, const void* data, size_t size) {
    finish(lock, stream.end);
    post(comm, peer, data, size);
  }

  void receive(int peer, void* to, size_t size) { later(take(comm, peer, to, size)); }

  void later(Work work) {
    if (group_depth) grouped.emplace_back(&stream, std::move(work));
    else stream.add(std::move(work));
  }

  // All sends of a call come before its receives, since a send first finishes the stream.
  void send_to_all(const char* data, size_t size, size_t stride) {
    for (int peer = 0; peer < comm->size; peer++) send(peer, data + peer * stride, size);
  }

  void receive_from_all(char* to, size_t size) {
    for (int peer = 0; peer < comm->size; peer++) receive(peer, to + peer * size, size);
  }

  Lock lock;
  Communicator* comm;
  Stream& stream;
};

struct Bfloat16 {
  Bfloat16(float value) {
    uint32_t all;
    memcpy(&all, &value, 4);
    bits = value != value ? 0x7FC0 : (all + 0x7FFF + (all >> 16 & 1)) >> 16;
  }

  operator float() const {
    uint32_t all = uint32_t{bits} << 16;
    float value;
    memcpy(&value, &all, 4);
    return value;
  }

  uint16_t bits;
};

// As in a ring, the rank that a sum starts from depends on the element's place in the buffer.
template <class T>
void combine(void* to, const void* parts, size_t count, int ranks, int operation) {
  auto values = static_cast<const T*>(parts);
  for (size_t i = 0; i < count; i++) {
    size_t first = i * ranks / count;
    T total = values[first * count + i];
    for (int hop = 1; hop < ranks; hop++) {
      T next = values[(first + hop) % ranks * count + i];
      if (operation == kProduct) total = total * next;
      else if (operation == kMax) total = std::max(total, next);
      else if (operation == kMin) total = std::min(total, next);
      else total = total + next;
    }
    static_cast<T*>(to)[i] = operation == kAverage ? T(total / ranks) : total;
  }
}

int receive_and_combine(Call& call, void* to, size_t count, int type, int operation) {
  static constexpr decltype(&combine<float>) kCombine[] = {
      combine<int8_t>,   combine<uint8_t>,  combine<int32_t>, combine<uint32_t>, combine<int64_t>,
      combine<uint64_t>, combine<_Float16>, combine<float>,   combine<double>,   combine<Bfloat16>};
  if (type > kBfloat16 || operation > kAverage) return kInvalidArgument;
  int ranks = call.comm->size;
  auto parts = std::make_shared<std::vector<char>>(ranks * count * kBytes[type]);
  call.receive_from_all(parts->data(), count * kBytes[type]);
  call.later([=] { return kCombine[type](to, parts->data(), count, ranks, operation), true; });
  return kSuccess;
}

}  // namespace

extern "C" {

// Communicators. They are never freed, since queued work points to them.

int ncclGetUniqueId(UniqueId* id) {
  unsigned long long random;
  if (getrandom(&random, sizeof random, 0) < 0) return kInvalidArgument;
  *id = {};
  snprintf(id->text, sizeof id->text, "%llx", random);
  return kSuccess;
}

int ncclCommInitRank(Communicator** comm, int size, UniqueId id, int rank) {
  *comm = new Communicator(id.text, size, rank);
  return kSuccess;
}

int ncclCommInitRankConfig(Communicator** comm, int size, UniqueId id, int rank, void*) {
  return ncclCommInitRank(comm, size, id, rank);
}

int ncclCommSplit(Communicator* parent, int color, int key, Communicator** comm, void*) {
  Lock lock(global_mutex());
  int mine[2] = {color, key}, theirs[2];
  for (int peer = 0; peer < parent->size; peer++) post(parent, peer, mine, sizeof mine);
  int size = 0, rank = 0;
  for (int peer = 0; peer < parent->size; peer++) {
    retry(lock, take(parent, peer, theirs, sizeof theirs));
    size += theirs[0] == color;
    rank += theirs[0] == color && std::pair(theirs[1], peer) < std::pair(key, parent->rank);
  }
  auto id = parent->id + "." + std::to_string(parent->splits++) + "." + std::to_string(color);
  *comm = color == kNoColor ? nullptr : new Communicator(id, size, rank);
  return kSuccess;
}

int ncclCommCount(Communicator* comm, int* size) { return *size = comm->size, kSuccess; }
int ncclCommUserRank(Communicator* comm, int* rank) { return *rank = comm->rank, kSuccess; }
int ncclCommGetAsyncError(Communicator*, int* error) { return *error = kSuccess; }
int ncclCommFinalize(Communicator*) { return kSuccess; }
int ncclCommDestroy(Communicator*) { return kSuccess; }

int ncclCommAbort(Communicator* comm) {
  Lock lock(global_mutex());
  comm->aborted = true;
  return kSuccess;
}

int ncclGroupStart() { return group_depth++, kSuccess; }

int ncclGroupEnd() {
  if (--group_depth) return kSuccess;
  Lock lock(global_mutex());
  for (auto& [stream, work] : grouped) stream->add(std::move(work));
  grouped.clear();
  return kSuccess;
}

// Messages and collectives.

int ncclSend(const void* from, size_t count, int type, int peer, Communicator* comm, void* stream) {
  Call(comm, stream).send(peer, from, count * kBytes[type]);
  return kSuccess;
}

int ncclRecv(void* to, size_t count, int type, int peer, Communicator* comm, void* stream) {
  Call(comm, stream).receive(peer, to, count * kBytes[type]);
  return kSuccess;
}

int ncclBroadcast(const char* from, void* to, size_t count, int type, int root, Communicator* comm,
                  void* stream) {
  Call call(comm, stream);
  if (comm->rank == root) call.send_to_all(from, count * kBytes[type], 0);
  call.receive(root, to, count * kBytes[type]);
  return kSuccess;
}

int ncclBcast(char* data, size_t count, int type, int root, Communicator* comm, void* stream) {
  return ncclBroadcast(data, data, count, type, root, comm, stream);
}

int ncclGather(const char* from, char* to, size_t count, int type, int root, Communicator* comm,
               void* stream) {
  Call call(comm, stream);
  call.send(root, from, count * kBytes[type]);
  if (comm->rank == root) call.receive_from_all(to, count * kBytes[type]);
  return kSuccess;
}

int ncclAllGather(const char* from, char* to, size_t count, int type, Communicator* comm,
                  void* stream) {
  Call call(comm, stream);
  call.send_to_all(from, count * kBytes[type], 0);
  call.receive_from_all(to, count * kBytes[type]);
  return kSuccess;
}

int ncclAlltoAll(const char* from, char* to, size_t count, int type, Communicator* comm,
                 void* stream) {
  Call call(comm, stream);
  call.send_to_all(from, count * kBytes[type], count * kBytes[type]);
  call.receive_from_all(to, count * kBytes[type]);
  return kSuccess;
}

int ncclReduce(const char* from, void* to, size_t count, int type, int operation, int root,
               Communicator* comm, void* stream) {
  Call call(comm, stream);
  call.send(root, from, count * kBytes[type]);
  return comm->rank == root ? receive_and_combine(call, to, count, type, operation) : kSuccess;
}

int ncclAllReduce(const char* from, void* to, size_t count, int type, int operation,
                  Communicator* comm, void* stream) {
  Call call(comm, stream);
  call.send_to_all(from, count * kBytes[type], 0);
  return receive_and_combine(call, to, count, type, operation);
}

int ncclReduceScatter(const char* from, void* to, size_t count, int type, int operation,
                      Communicator* comm, void* stream) {
  Call call(comm, stream);
  call.send_to_all(from, count * kBytes[type], count * kBytes[type]);
  return receive_and_combine(call, to, count, type, operation);
}

}  // extern "C"
