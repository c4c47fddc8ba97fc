// Declares the commands, which take parsed arguments. Results go to stdout, and notes to stderr.
#pragma once

#include <optional>
#include <string>

#include "engine/inspect/inspect.h"
#include "engine/load/options.h"
#include "engine/package/plan_folder.h"

namespace tinyfuse::cli {

struct Arguments {
  std::string model;
  Options options;
  bool json = false;

  std::string text;  // a prompt, or what to tokenize; "-" is stdin
  std::optional<std::string> input;
  std::optional<std::string> output;
  std::string stage = "cuda";
  bool only_generated = false;
  CallChoice call;
  bool measure = false;
  GenerateOptions generating;
  bool has_temperature = false;
  bool has_seed = false;
  std::optional<int64_t> batch;
  bool resumes = false;
  std::optional<int64_t> stride;
  PlanRequest plan;
  bool candidates = false;
  std::string name = "model";  // of an export
};

std::string text_of(const Arguments& arguments);  // which may read stdin

void compile_command(const Arguments& arguments);
void dump_command(const Arguments& arguments);
void explain_command(const Arguments& arguments);
void check_command(const Arguments& arguments);
void export_command(const Arguments& arguments);
void run_command(const Arguments& arguments);
void generate_command(const Arguments& arguments);
void score_command(const Arguments& arguments);
void embed_command(const Arguments& arguments);
void classify_command(const Arguments& arguments);
void rerank_command(const Arguments& arguments);
void tokenize_command(const Arguments& arguments);
void doctor_command(const Arguments& arguments);

}  // namespace tinyfuse::cli
