// The commands, once their arguments are parsed. Results go to stdout, and notes to stderr.
#pragma once

#include <optional>
#include <string>

#include "engine/dump.h"
#include "engine/options.h"
#include "ir/sampling.h"
#include "ir/size.h"

namespace tinyfuse::cli {

struct Arguments {
  std::string model;
  Options options;
  bool json = false;

  std::string text;  // a prompt, or what to tokenize; "-" is stdin
  std::optional<std::string> input;
  std::optional<std::string> output;
  std::string stage = "cuda";
  CallChoice call;
  bool measure = false;
  int64_t count = 64;
  Sampling sampling;
  std::optional<int64_t> stride;
  bool tune = false;
  bool candidates = false;
};

void compile_command(const Arguments& arguments);
void dump_command(const Arguments& arguments);
void explain_command(const Arguments& arguments);
void check_command(const Arguments& arguments);
void run_command(const Arguments& arguments);
void generate_command(const Arguments& arguments);
void score_command(const Arguments& arguments);
void tokenize_command(const Arguments& arguments);
void doctor_command(const Arguments& arguments);

}  // namespace tinyfuse::cli
