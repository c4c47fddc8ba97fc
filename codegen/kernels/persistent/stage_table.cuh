// Reads the persistent kernel's stage table, which has a row for each stage of a decode step.
#pragma once

#include "persistent/exchange.cuh"

// One word of the table, which converts to the type of the stage's parameter.
struct Argument {
  u64 word;
  u32 tag;

  DEVICE operator int() const { return static_cast<int>(word); }
  DEVICE operator i64() const { return static_cast<i64>(word); }
  template <class T>
  DEVICE operator T*() const {
    return static_cast<T*>(global_pointer(word));
  }
  template <class T, int PerWord>
  DEVICE operator Exchanged<T, PerWord>() const {
    return {static_cast<u64*>(global_pointer(word)), tag};
  }
};

// A row of the table. Its first word holds the stage's body and the number of arguments after it.
struct StageRow {
  static constexpr u64 kEnd = 0xffffffff;  // the first word of the two rows after the last
  const u64* table;
  u32 tag;
  int body = 0;
  int first_argument = 0;
  int next_row = 0;
  u64 next_word;  // which is read a stage early

  DEVICE StageRow(const u64* table, u32 tag) : table(table), tag(tag), next_word(table[0]) {
    advance();
  }

  DEVICE bool exists() const { return body >= 0; }
  DEVICE Argument operator[](int argument) const { return {table[first_argument + argument], tag}; }

  DEVICE void advance() {
    body = static_cast<int>(next_word);
    first_argument = next_row + 1;
    next_row = first_argument + static_cast<int>(next_word >> 32);
    next_word = table[next_row];
  }
};
