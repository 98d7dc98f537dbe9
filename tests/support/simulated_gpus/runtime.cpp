// The part of the CUDA runtime that torch calls. Device memory is host memory.

// CUDA's headers expect these from a header that only its compiler ships.
#define __device_builtin__
#define __host__
#define __device__
#define __align__(n) __attribute__((aligned(n)))
#define __builtin_align__(n) __align__(n)
#define CUDARTAPI
#include <driver_types.h>
#include <pthread.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <map>
#include <string>
#include <vector>

#include "streams.h"

namespace {

constexpr int kGpus = 4;
constexpr size_t kMemory = size_t{16} << 30;
// An event passes when it has been polled this often, so that a loop of queries ends.
constexpr int kQueriesToPass = 3;

struct Event {
  Marker marker;
  int queries = 0;
};

struct State {
  std::mutex mutex;
  std::vector<Stream*> streams;  // The default streams come first.
  std::map<const char*, size_t> pinned;
  bool has_context[kGpus] = {};
  bool started = false, forked = false;
  long kernels = 0;

  State() {
    for (int device = 0; device < kGpus; device++) streams.push_back(new Stream(device, 0, true));
  }
};

// Never freed, since torch calls in from its own static destructors.
State& state = *new State;
thread_local int current_device = 0;
thread_local cudaError_t last_error = cudaSuccess;
thread_local long host_syncs = 0;

__attribute__((constructor)) void watch_forks() {
  pthread_atfork([] { state.mutex.lock(); }, [] { state.mutex.unlock(); }, [] {
    state.forked = state.started;
    state.mutex.unlock();
  });
}

cudaError_t fail(cudaError_t error) { return last_error = error; }

// Begins each call that needs a context. As with a real driver, a forked child cannot have one.
#define IN_CONTEXT                                             \
  Lock lock(state.mutex);                                      \
  if (state.forked) return fail(cudaErrorInitializationError); \
  state.started = state.has_context[current_device] = true

// The numbers of the GPUs that CUDA_VISIBLE_DEVICES leaves.
std::vector<int> visible() {
  const char* list = getenv("CUDA_VISIBLE_DEVICES");
  std::vector<int> gpus;
  for (const char* at = list ? list : "0,1,2,3"; *at >= '0' && *at < '0' + kGpus; at += 2) {
    gpus.push_back(*at - '0');
    if (at[1] != ',') break;
  }
  return gpus;
}

bool overlaps_pinned(const void* pointer, size_t size = 1) {
  auto start = static_cast<const char*>(pointer);
  auto after = state.pinned.lower_bound(start + size);
  return after != state.pinned.begin() && std::prev(after)->first + std::prev(after)->second > start;
}

// The host waits. That costs a training loop time only if the model's kernels come first.
void wait_for(Lock& lock, Marker marker) {
  host_syncs += marker.follows_default;
  retry(lock, [&] { return Clock::now() >= marker.awake && advance(marker); });
}

void wait_for_device(Lock& lock, int device) {
  for (Stream* stream : std::vector(state.streams)) {
    if (stream->device == device) wait_for(lock, stream->end);
  }
}

// Like fresh memory on a GPU, it is not zero: every float in it is NaN.
void* allocate(size_t size) {
  size = (size + 4095) / 4096 * 4096;
  return memset(aligned_alloc(4096, size), 0xFF, size);
}

void queue_copy(Stream& stream, void* to, const void* from, size_t size) {
  stream.add([=] { return memmove(to, from, size), true; });
}

int succeed() { return 0; }

}  // namespace

std::mutex& global_mutex() { return state.mutex; }

Stream& stream_of(void* handle) {
  // The smallest handles are CUDA's names for the default stream.
  bool is_default = reinterpret_cast<uintptr_t>(handle) <= 2;
  return is_default ? *state.streams[current_device] : *static_cast<Stream*>(handle);
}

extern "C" {

// For the Python side.

// A kernel runs at once, so all that was queued before it must be done first.
void simulator_before_kernel(int device, void* handle) {
  Lock lock(state.mutex);
  state.kernels++;
  state.has_context[device] = true;
  finish(lock, (handle ? stream_of(handle) : *state.streams[device]).end);
}

void simulator_sleep(void* handle, double seconds) {
  Lock lock(state.mutex);
  Marker& end = stream_of(handle).end;
  auto length = std::chrono::duration_cast<Clock::duration>(std::chrono::duration<double>(seconds));
  end.awake = std::max(end.awake, Clock::now()) + length;
}

long simulator_host_syncs() { return host_syncs; }
long simulator_kernels() { return state.kernels; }

long simulator_pinned_bytes() {
  Lock lock(state.mutex);
  long total = 0;
  for (auto& [start, size] : state.pinned) total += size;
  return total;
}

// Errors and devices.

cudaError_t cudaPeekAtLastError() { return last_error; }

cudaError_t cudaGetLastError() {
  cudaError_t error = last_error;
  last_error = cudaSuccess;
  return error;
}

cudaError_t cudaDriverGetVersion(int* version) { return *version = 13000, cudaSuccess; }
cudaError_t cudaRuntimeGetVersion(int* version) { return *version = 13000, cudaSuccess; }
cudaError_t cudaGetDevice(int* device) { return *device = current_device, cudaSuccess; }

cudaError_t cudaGetDeviceCount(int* count) {
  *count = visible().size();
  return *count ? cudaSuccess : fail(cudaErrorNoDevice);
}

cudaError_t cudaSetDevice(int device) {
  if (device < 0 || device >= int(visible().size())) return fail(cudaErrorInvalidDevice);
  current_device = device;
  IN_CONTEXT;
  return cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int device) {
  if (device < 0 || device >= int(visible().size())) return fail(cudaErrorInvalidDevice);
  *properties = {};
  strcpy(properties->name, "Simulated GPU");
  properties->uuid.bytes[15] = properties->pciBusID = 1 + visible()[device];
  properties->major = 9;
  properties->totalGlobalMem = kMemory;
  properties->multiProcessorCount = 4;
  properties->warpSize = 32;
  properties->maxThreadsPerBlock = properties->maxThreadsPerMultiProcessor = 1024;
  properties->sharedMemPerBlock = 48 << 10;
  std::fill_n(properties->maxGridSize, 3, 65535);
  std::fill_n(properties->maxThreadsDim, 3, 1024);
  return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int* value, int, int) { return *value = 0, cudaSuccess; }
cudaError_t cudaDeviceCanAccessPeer(int* can, int, int) { return *can = 0, cudaSuccess; }

cudaError_t cudaDeviceSynchronize() {
  IN_CONTEXT;
  wait_for_device(lock, current_device);
  return cudaSuccess;
}

int cuDevicePrimaryCtxGetState(int device, unsigned* flags, int* active) {
  *flags = 0;
  *active = state.has_context[device] && !state.forked;
  return 0;
}

int cuCtxGetCurrent(void** context) { return *context = &state, 0; }

cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned,
                                             unsigned long long, int* status) {
  *function = reinterpret_cast<void*>(succeed);
  if (!strcmp(name, "cuCtxGetCurrent")) *function = reinterpret_cast<void*>(cuCtxGetCurrent);
  if (!strcmp(name, "cuDevicePrimaryCtxGetState")) {
    *function = reinterpret_cast<void*>(cuDevicePrimaryCtxGetState);
  }
  if (status) *status = 0;
  return cudaSuccess;
}

// Memory.

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  IN_CONTEXT;
  *free = *total = kMemory;
  return cudaSuccess;
}

cudaError_t cudaMalloc(void** pointer, size_t size) {
  IN_CONTEXT;
  if (size > kMemory) return fail(cudaErrorMemoryAllocation);
  *pointer = allocate(size);
  return cudaSuccess;
}

cudaError_t cudaFree(void* pointer) {
  IN_CONTEXT;
  for (int device = 0; device < kGpus; device++) wait_for_device(lock, device);
  free(pointer);
  return cudaSuccess;
}

cudaError_t cudaHostRegister(void* pointer, size_t size, unsigned) {
  IN_CONTEXT;
  if (overlaps_pinned(pointer, size)) return fail(cudaErrorHostMemoryAlreadyRegistered);
  state.pinned[static_cast<char*>(pointer)] = size;
  return cudaSuccess;
}

cudaError_t cudaHostUnregister(void* pointer) {
  IN_CONTEXT;
  for (int device = 0; device < kGpus; device++) wait_for_device(lock, device);
  bool known = state.pinned.erase(static_cast<char*>(pointer));
  return known ? cudaSuccess : fail(cudaErrorHostMemoryNotRegistered);
}

cudaError_t cudaHostAlloc(void** pointer, size_t size, unsigned flags) {
  return cudaHostRegister(*pointer = allocate(size), size, flags);
}

cudaError_t cudaFreeHost(void* pointer) {
  cudaError_t error = cudaHostUnregister(pointer);
  if (error == cudaSuccess) free(pointer);
  return error;
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* pointer) {
  Lock lock(state.mutex);
  *attributes = {};
  if (overlaps_pinned(pointer)) attributes->type = cudaMemoryTypeHost;
  return cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t size, int kind, void* handle) {
  IN_CONTEXT;
  Stream& stream = stream_of(handle);
  if (kind == cudaMemcpyHostToDevice && !overlaps_pinned(from)) {
    // The driver reads pageable memory before it returns.
    std::string staged(static_cast<const char*>(from), size);
    stream.add([to, staged = std::move(staged)] {
      return memcpy(to, staged.data(), staged.size()), true;
    });
    return cudaSuccess;
  }
  queue_copy(stream, to, from, size);
  if (kind == cudaMemcpyDeviceToHost && !overlaps_pinned(to)) wait_for(lock, stream.end);
  return cudaSuccess;
}

cudaError_t cudaMemcpyPeerAsync(void* to, int, const void* from, int, size_t size, void* handle) {
  return cudaMemcpyAsync(to, from, size, cudaMemcpyDeviceToDevice, handle);
}

cudaError_t cudaMemcpy(void* to, const void* from, size_t size, int) {
  IN_CONTEXT;
  queue_copy(stream_of(nullptr), to, from, size);
  wait_for(lock, stream_of(nullptr).end);
  return cudaSuccess;
}

cudaError_t cudaMemsetAsync(void* to, int value, size_t size, void* handle) {
  IN_CONTEXT;
  stream_of(handle).add([=] { return memset(to, value, size), true; });
  return cudaSuccess;
}

// Streams. They are never destroyed, since markers point to them.

cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  return *least = 0, *greatest = -5, cudaSuccess;
}

cudaError_t cudaStreamCreateWithPriority(void** handle, unsigned, int priority) {
  IN_CONTEXT;
  *handle = state.streams.emplace_back(new Stream(current_device, priority, false));
  return cudaSuccess;
}

cudaError_t cudaStreamCreateWithFlags(void** handle, unsigned flags) {
  return cudaStreamCreateWithPriority(handle, flags, 0);
}

cudaError_t cudaStreamCreate(void** handle) { return cudaStreamCreateWithFlags(handle, 0); }
cudaError_t cudaStreamDestroy(void*) { return cudaSuccess; }
cudaError_t cudaStreamIsCapturing(void*, int* status) { return *status = 0, cudaSuccess; }
cudaError_t cudaStreamGetCaptureInfo(void*, int* status) { return *status = 0, cudaSuccess; }
cudaError_t cudaThreadExchangeStreamCaptureMode(int*) { return cudaSuccess; }

cudaError_t cudaStreamGetPriority(void* handle, int* priority) {
  IN_CONTEXT;
  *priority = stream_of(handle).priority;
  return cudaSuccess;
}

cudaError_t cudaStreamSynchronize(void* handle) {
  IN_CONTEXT;
  wait_for(lock, stream_of(handle).end);
  return cudaSuccess;
}

cudaError_t cudaStreamQuery(void* handle) {
  IN_CONTEXT;
  Marker end = stream_of(handle).end;
  return Clock::now() >= end.awake && advance(end) ? cudaSuccess : cudaErrorNotReady;
}

cudaError_t cudaStreamWaitEvent(void* handle, Event* event, unsigned) {
  IN_CONTEXT;
  Stream& stream = stream_of(handle);
  stream.add([marker = event->marker] { return advance(marker); });
  stream.end.awake = std::max(stream.end.awake, event->marker.awake);
  stream.end.follows_default |= event->marker.follows_default;
  return cudaSuccess;
}

// Events.

cudaError_t cudaEventCreateWithFlags(Event** event, unsigned) {
  IN_CONTEXT;
  *event = new Event;
  return cudaSuccess;
}

cudaError_t cudaEventCreate(Event** event) { return cudaEventCreateWithFlags(event, 0); }

cudaError_t cudaEventDestroy(Event* event) {
  delete event;
  return cudaSuccess;
}

cudaError_t cudaEventRecordWithFlags(Event* event, void* handle, unsigned) {
  IN_CONTEXT;
  Stream& stream = stream_of(handle);
  stream.add([] { return true; });
  *event = {stream.end};
  return cudaSuccess;
}

cudaError_t cudaEventRecord(Event* event, void* handle) {
  return cudaEventRecordWithFlags(event, handle, 0);
}

// Neither of the next two opens a context on the current device: the event has its own.
cudaError_t cudaEventSynchronize(Event* event) {
  Lock lock(state.mutex);
  if (state.forked) return fail(cudaErrorInitializationError);
  wait_for(lock, event->marker);
  return cudaSuccess;
}

cudaError_t cudaEventQuery(Event* event) {
  Lock lock(state.mutex);
  if (state.forked) return fail(cudaErrorInitializationError);
  const Marker& marker = event->marker;
  if (!marker.stream) return cudaSuccess;
  if (Clock::now() < marker.awake) return cudaErrorNotReady;
  if (marker.stream->done >= marker.position) return cudaSuccess;
  return ++event->queries >= kQueriesToPass && advance(marker) ? cudaSuccess : cudaErrorNotReady;
}

cudaError_t cudaEventElapsedTime(float* milliseconds, Event*, Event*) {
  return *milliseconds = 0, cudaSuccess;
}

// A real kernel cannot run here, and doing nothing would be a silent wrong result.

cudaError_t cudaLaunchKernel() {
  fputs("simulated GPUs: kernels.py has no CPU kernel for this operator\n", stderr);
  return fail(cudaErrorNotSupported);
}

cudaError_t __cudaLaunchKernel() { return cudaLaunchKernel(); }
cudaError_t cudaLaunchKernelExC() { return cudaLaunchKernel(); }
cudaError_t __cudaGetKernel(void** kernel) { return *kernel = &state, cudaSuccess; }
cudaError_t __cudaPushCallConfiguration() { return cudaSuccess; }
cudaError_t __cudaPopCallConfiguration() { return cudaSuccess; }
cudaError_t cudaFuncSetAttribute() { return cudaSuccess; }

}  // extern "C"
