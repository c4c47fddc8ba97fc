// Implements `embed`, `classify` and `rerank`: what each asks of the model, and how it prints that.
#include <fmt/compile.h>
#include <fmt/ranges.h>

#include <cmath>
#include <cstring>

#include "cli/commands/encode_file.h"
#include "cli/commands/json_lines.h"
#include "cli/commands/result_stream.h"
#include "cli/console.h"
#include "engine/encode/answers.h"
#include "engine/package/own_files.h"
#include "support/error.h"
#include "support/parallel.h"
#include "text/unicode.h"

namespace tinyfuse::cli {
namespace {

// Version 1 of NumPy's format, whose header ends on a multiple of 64 bytes.
std::string npy_header(int64_t rows, int64_t width) {
  constexpr std::string_view kStart("\x93NUMPY\x01\x00\x76\x00", 10);
  const std::string fields =
      fmt::format("{{'descr': '<f4', 'fortran_order': False, 'shape': ({}, {}), }}", rows, width);
  return fmt::format("{}{:<117}\n", kStart, fields);
}

std::string line_start(const TextChunk::Entry& entry) {
  return fmt::format("{{\"index\":{}{}{}", entry.index,
                     entry.id.empty() ? "" : ",\"id\":", entry.id);
}

// Writes what `line_of` gives for each item that has a result. Printing floats is worth every core,
// and a few lines at a time keep to the same memory.
bool write_lines(const TextChunk& chunk, const TextReport& report,
                 const std::function<bool(const std::string&)>& write,
                 const std::function<std::string(size_t)>& line_of) {
  constexpr size_t kAtOnce = 2048;
  std::string joined;
  std::vector<std::string> lines(kAtOnce);
  for (size_t first = 0; first < chunk.items.size(); first += kAtOnce) {
    const size_t count = std::min(kAtOnce, chunk.items.size() - first);
    parallel_for(count, [&](size_t i) {
      const bool is_bad = report.errors.contains(static_cast<int64_t>(first + i));
      lines[i] = is_bad ? "" : line_of(first + i);
    });
    joined.clear();
    for (const std::string& line : std::span(lines).first(count)) joined += line;
    if (!write(joined)) return false;
  }
  return true;
}

std::string embedding_line(const TextChunk::Entry& entry, std::span<const float> values) {
  fmt::basic_memory_buffer<char, 16384> line;
  fmt::format_to(fmt::appender(line), "{},\"embedding\":[", line_start(entry));
  for (const float value : values) fmt::format_to(fmt::appender(line), FMT_COMPILE("{},"), value);
  return fmt::format("{}]}}\n", std::string_view(line.data(), line.size() - 1));
}

std::string npy_rows(const TextChunk& chunk, std::span<const float> values, int64_t width) {
  std::vector<float> rows(chunk.count * width, NAN);
  for (size_t i = 0; i < chunk.entries.size(); ++i)
    std::copy_n(&values[i * width], width, &rows[(chunk.entries[i].index - chunk.first) * width]);
  return {reinterpret_cast<const char*>(rows.data()), rows.size() * sizeof(float)};
}

std::string label_line(const TextChunk::Entry& entry, const Classification& answer,
                       const Names& labels, bool as_json) {
  const float best = answer.scores[std::ranges::find(labels, answer.label) - labels.begin()];
  if (!as_json) return fmt::format("{}\t{}\t{:.4f}\n", entry.index, answer.label, best);
  Names scores;
  for (size_t i = 0; i < labels.size(); ++i)
    scores.push_back(fmt::format("{}:{}", in_quotes(labels[i]), answer.scores[i]));
  return fmt::format("{},\"label\":{},\"scores\":{{{}}}}}\n", line_start(entry),
                     in_quotes(answer.label), fmt::join(scores, ","));
}

std::string span_lines(const TextChunk::Entry& entry, std::string_view text,
                       const std::vector<Span>& spans, bool as_json) {
  Names parts;
  for (const Span& span : spans) {
    const std::string words = in_quotes(text.substr(span.start, span.end - span.start));
    const Span place = in_characters(span, text);
    parts.push_back(
        !as_json ? fmt::format("{}\t{}\t{:.4f}\t{}\n", entry.index, span.label, span.score, words)
                 : fmt::format(R"({{"label":{},"score":{},"text":{},"start":{},"end":{}}})",
                               in_quotes(span.label), span.score, words, place.start, place.end));
  }
  if (!as_json) return fmt::format("{}", fmt::join(parts, ""));
  return fmt::format("{},\"spans\":[{}]}}\n", line_start(entry), fmt::join(parts, ","));
}

}  // namespace

void embed_command(const Arguments& arguments) {
  const Source source = resolve_source(arguments.model, arguments.options);
  std::optional<std::string> name = arguments.output == "-" ? std::nullopt : arguments.output;
  const std::string extension = lower_case_extension(name.value_or(""));
  const bool is_npy = extension == ".npy";
  if (!is_npy && !extension.empty() && extension != ".jsonl" && extension != ".ndjson" &&
      extension != ".json")
    fail("{}: embeddings are written as .jsonl or .npy. Name one of those.", name.value_or(""));
  const std::string input = arguments.input == "-" ? "/dev/stdin" : arguments.input.value();
  for (const char* suffix : {"", ".partial"}) {
    if (!name || !std::filesystem::is_regular_file(*name + suffix)) continue;
    refuse_to_replace(input, *name + suffix, "the file of texts");
    refuse_to_replace(source, *name + suffix);
  }
  ResultStream out(name);
  EncodeFile file(source, arguments, "embed");
  const int64_t width = file.encoder().settings().width;
  file.run([&](const TextRequest& request) {
    std::vector<float> rows(request.items.size() * width);
    TextReport report = embed_texts(file.encoder(), request, rows);
    const auto write = [&, rows = std::move(rows)](const TextChunk& chunk,
                                                   const TextReport& faults) {
      if (is_npy) {
        if (chunk.first == 0) out.write(npy_header(file.count(), width));
        out.write(npy_rows(chunk, rows, width));
        out.rewrite_start(npy_header(chunk.first + chunk.count, width));
        return true;
      }
      const auto to_file = [&](const std::string& lines) { return out.write(lines); };
      return write_lines(chunk, faults, to_file, [&](size_t i) {
        return embedding_line(chunk.entries[i], std::span(rows).subspan(i * width, width));
      });
    };
    return std::pair(std::move(report), EncodeFile::Writer(write));
  });
  if (file.has_results()) out.close();
  file.finish();
}

void classify_command(const Arguments& arguments) {
  EncodeFile file(resolve_source(arguments.model, arguments.options), arguments, "classify");
  const TextSettings& settings = file.encoder().settings();
  file.run([&](const TextRequest& request) {
    std::vector<Classification> classes;
    TextReport report = classify_texts(file.encoder(), request, classes);
    const auto write = [&, classes = std::move(classes)](const TextChunk& chunk,
                                                         const TextReport& faults) {
      return write_lines(chunk, faults, print, [&](size_t i) {
        if (settings.task == Task::classify)
          return label_line(chunk.entries[i], classes[i], settings.labels, arguments.json);
        return span_lines(chunk.entries[i], std::get<std::string>(chunk.items[i].text),
                          classes[i].spans, arguments.json);
      });
    };
    return std::pair(std::move(report), EncodeFile::Writer(write));
  });
  file.finish();
}

void rerank_command(const Arguments& arguments) {
  if (arguments.text == "-" && arguments.input == "-")
    fail("QUERY and FILE cannot both be read from stdin.");
  const std::string query = text_of(arguments);
  with_error_context("the query", [&] { require_utf8(query); });
  EncodeFile file(resolve_source(arguments.model, arguments.options), arguments, "rerank", query);
  std::vector<RankedText> ranks;
  std::map<int64_t, std::string> ids;
  file.run([&](const TextRequest& request) {
    std::vector<float> scores;
    TextReport report = score_pairs(file.encoder(), request, scores);
    const auto keep = [&, scores = std::move(scores)](const TextChunk& chunk,
                                                      const TextReport& faults) {
      for (int64_t i = 0; i < scores.size(); ++i) {
        const TextChunk::Entry& entry = chunk.entries[i];
        if (!faults.errors.contains(i)) ranks.push_back({entry.index, scores[i]});
        if (arguments.json && !entry.id.empty()) ids[entry.index] = entry.id;
      }
      return true;
    };
    return std::pair(std::move(report), EncodeFile::Writer(keep));
  });
  sort_ranks(ranks);
  for (const auto& [index, score] : ranks) {
    const std::string line =
        arguments.json
            ? fmt::format("{},\"score\":{}}}\n",
                          line_start({index, 0, ids.contains(index) ? ids[index] : ""}), score)
            : fmt::format("{}\t{:.4f}\n", index, score);
    if (!print(line)) break;
  }
  file.finish();
}

}  // namespace tinyfuse::cli
