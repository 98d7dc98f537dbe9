// Streams as queues whose work is done as late as CUDA allows: only when something waits for it.
// Code that forgets to wait then sees stale memory every time, and not once in a million steps.
#pragma once

#include <algorithm>
#include <chrono>
#include <deque>
#include <functional>
#include <mutex>
#include <thread>

using Clock = std::chrono::steady_clock;
using Lock = std::unique_lock<std::mutex>;

// Returns false while it cannot be done, because a peer has not sent its part.
using Work = std::function<bool()>;

struct Stream;

// A place in a stream's queue.
struct Marker {
  Stream* stream = nullptr;
  long position = 0;
  Clock::time_point awake;       // When the sleeps before it are over.
  bool follows_default = false;  // Whether it comes after work of a default stream.
};

struct Stream {
  Stream(int device, int priority, bool is_default) : device(device), priority(priority) {
    end.stream = this;
    end.follows_default = is_default;
  }

  void add(Work work) {
    queue.push_back(std::move(work));
    end.position++;
  }

  int device, priority;
  std::deque<Work> queue;
  long done = 0;
  Marker end;
};

// Guards all state of the library.
std::mutex& global_mutex();

// The stream of a handle. A null handle is the current device's default stream.
Stream& stream_of(void* handle);

// Do the work before `marker`, as far as the peers allow. Return whether all of it is done.
inline bool advance(const Marker& marker) {
  Stream* stream = marker.stream;
  while (stream && stream->done < marker.position) {
    if (!stream->queue.front()()) return false;
    stream->queue.pop_front();
    stream->done++;
  }
  return true;
}

// Call `work` until it succeeds, and let other threads in meanwhile.
inline void retry(Lock& lock, const Work& work) {
  for (int pause = 50; !work(); pause = std::min(2 * pause, 2000)) {
    lock.unlock();
    std::this_thread::sleep_for(std::chrono::microseconds(pause));
    lock.lock();
  }
}

inline void finish(Lock& lock, Marker marker) {
  retry(lock, [&] { return advance(marker); });
}
