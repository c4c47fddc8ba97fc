// Prints the report as one HTML page. It has no script, and its policy forbids loading anything.
#include <fmt/ranges.h>

#include <algorithm>
#include <map>

#include "report/drawings.h"
#include "report/explain.h"
#include "report/wording.h"
#include "support/embedded.h"
#include "support/names.h"

namespace tinyfuse {

std::span<const EmbeddedFile> page_styles();

namespace {

// The rows after the head link to as many kernels as `linked`.
Markup print_table(const Table& table, size_t linked = 0) {
  Markup rows;
  for (size_t i = 0; i < table.rows.size(); ++i) {
    Markup cells;
    for (size_t column = 0; column < table.rows[i].size(); ++column) {
      Markup cell = escape(table.rows[i][column]);
      if (column == 0 && i >= 1 && i <= linked)
        cell = markup(R"(<a href="#kernel-{0}">{0} · {1}</a>)", i, cell);
      cells += markup(R"(<{0}{1}>{2}</{0}>)", i == 0 ? "th" : "td",
                      Markup{table.right.contains(column) ? R"( class="right")" : ""}, cell);
    }
    rows += markup("<tr>{}</tr>\n", cells);
  }
  return markup("<div class=\"wide\"><table>\n{}</table></div>\n", rows);
}

Markup print_notes(const Report& report) {
  Markup notes;
  if (report.program().role == Role::decode) {
    notes += markup("<li>Schedule: {} ({})</li>", name_of(report.program().schedule),
                    choice_of_schedule(report));
  }
  for (const std::string& note : report.notes) notes += markup("<li>{}</li>", note);
  return notes.text.empty() ? notes : markup(R"(<ul class="notes">{}</ul>)", notes);
}

std::string caption_of_roofline(const Report& report, const Roofline& roofline) {
  return fmt::format(
      "The roofs are those of {}, whose memory gives {}. Each dot is a kernel with flops, {}.",
      roofline.card, abbreviate(1e6 * roofline.bytes, "B/s"),
      report.roofline ? "at a height from its measured time"
                      : "at its predicted limit, since nothing was measured");
}

Markup print_colours(const std::vector<Entry>& groups) {
  std::vector<std::string> kinds;
  Markup colours;
  for (const Entry& group : groups) {
    if (add_once(kinds, group.kernel->kind))
      colours += markup(R"( <span class="colour {0}">{0}</span>)", group.kernel->kind);
  }
  return colours;
}

std::string caption_of_memory(const Report& report) {
  std::map<Storage, double> bytes;
  for (const Buffer& buffer : report.program().buffers)
    bytes[buffer.storage] +=
        static_cast<double>(evaluate(byte_count(buffer.type), report.selection.sizes));
  std::vector<std::string> parts;
  for (const auto& [storage, name] : {std::pair(Storage::weight, "weights"),
                                      {Storage::state, "cache"},
                                      {Storage::input, "inputs"},
                                      {Storage::output, "outputs"}}) {
    if (bytes[storage] > 0) parts.push_back(abbreviate(bytes[storage], "B") + " of " + name);
  }
  const auto arena = static_cast<double>(evaluate(
      report.program().arena_bytes + report.program().exchange_bytes, report.selection.sizes));
  const std::string drawn =
      arena == 0 ? "This call stores no temporary."
                 : fmt::format(
                       "Temporaries share {}. Each holds its place from the kernel that writes "
                       "it, whose colour it has, to the last that reads it.",
                       abbreviate(arena, "B"));
  return parts.empty() ? drawn : fmt::format("{} It also uses {}.", drawn, fmt::join(parts, ", "));
}

Markup print_kernel(const Report& report, const Entry& entry, size_t number) {
  const Launch& launch = *entry.launch;
  Markup facts;
  const auto add = [&](const char* label, const Markup& words) {
    if (!words.text.empty()) facts += markup("<dt>{}</dt><dd>{}</dd>", label, words);
  };
  Markup formulas;
  for (const ComputedNode& node : launch.nodes)
    formulas += markup("<code>{}</code>", to_string(node));
  const Listing& listing = *std::ranges::find(report.listings, entry.kernel->name, &Listing::name);
  add("Boundary", escape(launch.boundary));
  add("Computes", formulas);
  add("On", escape(launch.operands));
  add("Shape", escape(shape_of(report, entry)));
  add("Template",
      markup(R"(<a href="#{0}">{0}</a>, {1})", listing.template_file, entry.kernel->schedule));
  for (const std::string& note : launch.notes) add("Note", escape(note));
  return markup(R"(<section id="kernel-{0}" class="kernel {1}"><h3>{2}{3} <small>{4}</small>)"
                R"(<a href="#">top</a></h3><dl>{5}</dl><pre>{6}</pre></section>)"
                "\n",
                number, entry.kernel->kind, number > 0 ? fmt::format("{} · ", number) : "",
                launch.name, entry.kernel->name, facts, highlight(listing.text));
}

Markup print_sources(const Report& report, const std::vector<Entry>& groups) {
  Markup sources = markup("<h2>Kernels</h2>\n");
  for (size_t i = 0; i < groups.size(); ++i) sources += print_kernel(report, groups[i], i + 1);
  if (report.is_staged()) sources += print_kernel(report, report.launches[0], 0);
  sources += markup("<h2>Templates</h2>\n");
  for (const Listing& listing : report.listings) {
    if (!listing.template_file.empty()) continue;
    sources += markup(R"(<details><summary>{0}</summary><pre id="{0}">{1}</pre></details>)"
                      "\n",
                      listing.name, highlight(listing.text));
  }
  return sources;
}

Markup print_head(const Report& report) {
  return markup(R"(<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>{}: tinyfuse explain</title>
<style>
{}</style>
)",
                report.model, Markup{std::string(page_styles()[0].text)});
}

Markup print_graph(const Report& report, const Grouping& grouping) {
  return markup(R"(<section><h2>Graph</h2>
<p class="caption">Each outline is a {}; click it for its source. A node that two of them share is
dashed, and so is an arrow to a later layer.</p>
{}</section>
)",
                report.is_staged() ? "stage of the persistent kernel" : "kernel",
                draw_graph(report, grouping));
}

Markup print_figure(std::string_view title, const Markup& figure, const std::string& caption) {
  return markup("<section><h2>{}</h2>{}<p class=\"caption\">{}</p></section>\n", title, figure,
                caption);
}

}  // namespace

std::string explain_as_html(const Report& report) {
  const Grouping grouping = group_equal(report.parts());
  const std::vector<Entry>& groups = grouping.groups;
  const Roofline roofline = report.roofline.value_or(typical_roofline());
  const std::string legend = fmt::format("{}", fmt::join(legend_of(report), " "));

  Markup figures = print_figure("Fusion", print_table(table_of_levels(report)), legend);
  figures += print_figure("Roofline", draw_roofline(roofline, groups),
                          caption_of_roofline(report, roofline));
  figures += print_figure("Memory", draw_memory(report, grouping), caption_of_memory(report));

  Markup page = markup("<!DOCTYPE html>\n<html lang=\"en\">\n{}", print_head(report));
  page += markup("<header><h1>{}</h1><p>{}{}</p>{}</header>\n", report.model, heading_of(report),
                 print_colours(groups), print_notes(report));
  page += markup("<main>\n{}<div>\n{}</div>\n</main>\n", print_graph(report, grouping), figures);
  page += markup("<h2>Costs</h2>\n{}<p class=\"caption\">{}</p>\n",
                 print_table(table_of_groups(report, groups), groups.size()), legend);
  page += markup("{}</html>\n", print_sources(report, groups));
  return page.text;
}

}  // namespace tinyfuse
