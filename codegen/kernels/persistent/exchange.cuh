// Passes values from one stage of the persistent kernel to the next, with no grid barrier.
//
// A value travels in 64-bit words: 32 bits of data, and a tag that names the step. The reader polls
// until each word that it needs has this step's tag, so the wait and the read are one trip to L2.
// Each value has words of its own, which are written once a step.
#pragma once

#include "base/host.cuh"
#include "base/ptx_grid.cuh"
#include "base/vector.cuh"

// Times out a poll for a word that will never come. It lies at the start of shared memory.
struct Watchdog {
  u64* given_up;  // set by any block that times out
  int* stuck;     // tells the host
  u32 patience;

  // It counts polls and not time, since the clock runs on while another process has the GPU. After
  // it gives up, the launch runs on to its end with wrong values, which the host throws away.
  DEVICE bool gives_up(u32 polls) const {
    if (polls >= patience) {
      tell_host(stuck, 1);
      publish(given_up, read_back(stuck));  // so the host knows before any wrong token comes
    }
    u64 by_any = 0;
    peek(by_any, given_up, true);
    return by_any != 0;
  }
};

DEVICE bool gives_up(u32 polls) {
  return __builtin_expect(polls % 32 == 0, 0) && shared_memory<Watchdog>().gives_up(polls);
}

template <class T>
DEVICE u32 bits_of(T value) {
  if constexpr (requires { value.bits; }) {
    return value.bits;
  } else if constexpr (kSameType<T, float>) {
    return __float_as_uint(value);
  } else {
    return value;
  }
}

template <class T>
DEVICE T from_bits(u32 bits) {
  if constexpr (requires(T value) { value.bits; }) {
    return {static_cast<decltype(T::bits)>(bits)};
  } else if constexpr (kSameType<T, float>) {
    return __uint_as_float(bits);
  } else {
    return static_cast<T>(bits);
  }
}

template <class T, int PerWord = 1>
struct Exchanged;

template <int Width, class T, int PerWord>
DEVICE Vector<T, Width> load(Exchanged<T, PerWord> from);

// Stands in for a pointer to T, so that a stage's code reads as it does in a kernel of its own.
// Two values of 16 or 8 bits can share a word if they are always stored together.
template <class T, int PerWord>
struct Exchanged {
  u64* words;
  u32 tag;

  // Vectors start on a word.
  template <class Index>
  DEVICE Exchanged operator+(Index offset) const {
    return {words + (offset >> (PerWord - 1)), tag};
  }

  template <class Index>
  DEVICE T operator[](Index offset) const {
    const Vector<T, PerWord> both = load<PerWord>(*this + offset);
    return offset % 2 == 0 ? both[0] : both[PerWord - 1];
  }

  DEVICE u64 word(u32 payload) const { return u64{tag} << 32 | payload; }
};

// A snapshot of a vector's tagged words, which may predate this step's write.
template <class T, int PerWord, int Width>
struct Peeked {
  static constexpr int kWords = Width / PerWord;
  Exchanged<T, PerWord> from;
  u64 words[kWords];

  // What is not `wanted` counts as zeros that have arrived.
  DEVICE void look(bool wanted = true) {
#pragma unroll
    for (u64& word : words) word = from.word(0);
    if constexpr (kWords == 1) peek(words[0], from.words, wanted);
#pragma unroll
    for (int i = 1; i < kWords; i += 2) peek(words[i - 1], words[i], from.words + i - 1, wanted);
  }

  DEVICE bool has_arrived() const {
    bool all = true;
#pragma unroll
    for (const u64 word : words) all &= static_cast<u32>(word >> 32) == from.tag;
    return all;
  }

  DEVICE Vector<T, Width> values() const {
    Vector<T, Width> lanes;
#pragma unroll
    for (int lane = 0; lane < Width; ++lane)
      lanes[lane] =
          from_bits<T>(static_cast<u32>(words[lane / PerWord]) >> lane % PerWord * 8 * sizeof(T));
    return lanes;
  }

  DEVICE Vector<T, Width> received() const { return has_arrived() ? values() : load<Width>(from); }
};

// Starts loading a value that has most likely arrived, such as a residual. `received()` ends it.
template <int Width, class T, int PerWord>
DEVICE Peeked<T, PerWord, Width> request(Exchanged<T, PerWord> from) {
  Peeked<T, PerWord, Width> peeked{from};
  peeked.look();
  return peeked;
}

// One polling pass over any number of words. It is complete if all had this step's tag.
struct Poll {
  bool is_complete = true;

  template <int Width, class T, int PerWord>
  DEVICE void read(Vector<T, Width>& to, Exchanged<T, PerWord> from, bool wanted = true) {
    Peeked<T, PerWord, Width> peeked{from};
    peeked.look(wanted);
    is_complete &= peeked.has_arrived();
    to = peeked.values();
  }

  // Unlike a vector, which gets zeros, a packet that is not wanted stays as it is.
  template <class Loaded, class T, int PerWord>
  DEVICE void read(Loaded& to, Exchanged<T, PerWord> from, bool wanted) {
    constexpr int kWords = sizeof(to) / 4;
    constexpr int kEach = 4 / (PerWord * sizeof(T));  // tagged words for each of those
    Vector<int, kEach * kWords> words;
    read(words, Exchanged<int>{from.words, from.tag}, wanted);
#pragma unroll
    for (int i = 0; i < kWords; ++i) {
      u32 word = 0;
#pragma unroll
      for (int j = 0; j < kEach; ++j) word |= words[kEach * i + j] << 32 / kEach * j;
      if (wanted) to.words[i] = word;
    }
  }

  // Ordinary memory has no tags, and needs no polling.
  DEVICE void read(Packet& to, const void* from, bool wanted) {
    if (wanted) to = load_once(from);
  }
};

// Calls look(poll) until all that it reads has arrived.
template <class Look>
DEVICE void receive(Look look) {
#pragma unroll 1
  for (u32 polls = 1;; ++polls) {
    Poll poll;
    look(poll);
    if (poll.is_complete || gives_up(polls)) return;
  }
}

template <int Width, class T, int PerWord>
DEVICE Vector<T, Width> load(Exchanged<T, PerWord> from) {
  Vector<T, Width> values;
  receive([&](Poll& poll) { poll.read(values, from); });
  return values;
}

// Polls for this thread's part of a row, laid out as Team::for_columns visits it.
template <int Columns, class Team, class T, int Width, int Steps, class Address>
DEVICE void receive_row(const Team& team, Vector<T, Width> (&row)[Steps], Address address_of) {
  constexpr int kTogether = ceil_div(Steps, ceil_div(Steps, 12));  // as registers allow
  constexpr int kStride = Team::kThreads * Width;
#pragma unroll
  for (int first = 0; first < Steps; first += kTogether) {
    receive([&](Poll& poll) {
#pragma unroll
      for (int step = first; step < first + kTogether && step < Steps; ++step) {
        const int column = step * kStride + team.rank * Width;
        poll.read(row[step], address_of(column),
                  (step + 1) * kStride <= Columns || column < Columns);
      }
    });
  }
}

template <class T, int PerWord, class Value, int Width>
DEVICE void store(Exchanged<T, PerWord> to, const Vector<Value, Width>& values) {
  constexpr int kWords = Width / PerWord;
  u64 words[kWords];
#pragma unroll
  for (int i = 0; i < kWords; ++i) {
    if constexpr (PerWord == 2) {
      words[i] = to.word(pack(values[2 * i], values[2 * i + 1], T{}));
    } else {
      T stored;
      store(&stored, values[i]);
      words[i] = to.word(bits_of(stored));
    }
  }
  if constexpr (kWords == 1) publish(to.words, words[0]);
#pragma unroll
  for (int i = 1; i < kWords; i += 2) publish(to.words + i - 1, words[i - 1], words[i]);
}

template <class T, int PerWord, class Value>
DEVICE void store(Exchanged<T, PerWord> to, const Value& value) {
  store(to, Vector<Value, 1>{value});
}
