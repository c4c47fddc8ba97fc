// Adjacent elements that move to and from memory in as few instructions as their size allows.
#pragma once

#include "base/ptx.cuh"

template <class A, class B>
constexpr bool kSameType = false;
template <class T>
constexpr bool kSameType<T, T> = true;
template <class T>
constexpr bool kIsHalf = kSameType<T, f16> || kSameType<T, bf16>;

// The largest power of two that divides a size, up to a packet's 16 bytes.
template <int Bytes>
constexpr int kAlignment = Bytes % 16 == 0 ? 16 : Bytes & -Bytes;

template <class T, int Width>
struct alignas(kAlignment<sizeof(T) * Width>) Vector {
  T lanes[Width];

  DEVICE T& operator[](int lane) { return lanes[lane]; }
  DEVICE const T& operator[](int lane) const { return lanes[lane]; }
};

DEVICE float widen(float x) { return x; }

// In f32's longer exponent these bits stand for 2^-120 of the value.
DEVICE float widen(f8 x) {
  const u32 size = x.bits & 0x7f;
  return __uint_as_float((x.bits & 0x80u) << 24 | (size == 0x7f ? 0x7ff : size) << 20) * 0x1p120f;
}

DEVICE f8 to_f8(float x) { return {static_cast<unsigned char>(pack(x, 0, f8{}))}; }

// Tells the compiler what holds for every buffer, so that it may merge neighbouring loads.
template <class T>
DEVICE T* aligned(T* buffer) {
  return static_cast<T*>(__builtin_assume_aligned(buffer, 16));
}

// `from` must be aligned as the vector is.
template <int Width, class T>
DEVICE Vector<T, Width> load(const T* from) {
  return *reinterpret_cast<const Vector<T, Width>*>(from);
}

// Choosing between whole words, and not between lanes, lets further loads start before this ends.
template <int Width, class Pointer>
DEVICE auto load_if(bool wanted, Pointer from) {
  using Loaded = decltype(load<Width>(from));
  using Words = Vector<u32, sizeof(Loaded) / 4>;
  return __builtin_bit_cast(Loaded,
                            wanted ? __builtin_bit_cast(Words, load<Width>(from)) : Words{});
}

template <class T>
DEVICE void store(T* to, T value) {
  *to = value;
}

DEVICE void store(f16* to, float value) { *to = to_f16(value); }

DEVICE void store(bf16* to, float value) { *to = to_bf16(value); }

// Floats are rounded on their way to a 16-bit type, two at a time.
template <class T, class Value, int Width>
DEVICE void store(T* to, const Vector<Value, Width>& values) {
  if constexpr (kIsHalf<T>) {
    Vector<u32, Width / 2> pairs;
#pragma unroll
    for (int i = 0; i < Width / 2; ++i) pairs[i] = pack(values[2 * i], values[2 * i + 1], T{});
    *reinterpret_cast<Vector<u32, Width / 2>*>(to) = pairs;
  } else {
    *reinterpret_cast<Vector<T, Width>*>(to) = values;
  }
}

DEVICE void store(f8* to, float value) { *to = to_f8(value); }

template <int Width>
DEVICE void store(f8* to, const Vector<float, Width>& values) {
  Vector<unsigned short, Width / 2> pairs;
#pragma unroll
  for (int i = 0; i < Width / 2; ++i) pairs[i] = pack(values[2 * i], values[2 * i + 1], f8{});
  *reinterpret_cast<decltype(pairs)*>(to) = pairs;
}

// The stores of a scatter that adds.
template <class T, class Value>
DEVICE void atomic_add(T* to, Value value) {
  if constexpr (sizeof(T) == 8) {
    atomicAdd(reinterpret_cast<u64*>(to), static_cast<u64>(value));
  } else {
    atomicAdd(to, static_cast<T>(value));
  }
}

template <int Width>
DEVICE void atomic_add(float* to, const Vector<float, Width>& values) {
  if constexpr (Width == 4) {
    add_packet(to, values[0], values[1], values[2], values[3]);
  } else {
#pragma unroll
    for (int lane = 0; lane < Width; ++lane) atomicAdd(to + lane, values[lane]);
  }
}

// A float must not be negative, so that its bits are in the order of its values.
template <class T, class Value>
DEVICE void atomic_max(T* to, Value value) {
  if constexpr (kSameType<T, float>) {
    atomicMax(reinterpret_cast<u32*>(to), __float_as_uint(value));
  } else {
    atomicMax(to, static_cast<T>(value));
  }
}

// The two 16-bit values in a register, as floats.
template <class T>
DEVICE Vector<float, 2> unpack_pair(u32 pair) {
  return {widen(T{static_cast<unsigned short>(pair)}),
          widen(T{static_cast<unsigned short>(pair >> 16)})};
}

// A packet of T, as floats.
template <class T>
DEVICE Vector<float, 16 / sizeof(T)> unpack(const Packet& packet) {
  Vector<float, 16 / sizeof(T)> values;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    if constexpr (kIsHalf<T>) {
      const Vector<float, 2> pair = unpack_pair<T>(packet.words[i]);
      values[2 * i] = pair[0];
      values[2 * i + 1] = pair[1];
    } else {
      values[i] = __uint_as_float(packet.words[i]);
    }
  }
  return values;
}

template <class T>
DEVICE constexpr T ceil_div(T a, int b) {
  return (a + b - 1) / b;
}
