// Draws the graph in SVG, with groups down the page in launch order and their nodes across it. An
// arrow within a group is a value in registers or shared memory; one between groups is a buffer.
#include <fmt/ranges.h>

#include <algorithm>
#include <map>
#include <set>

#include "report/drawings.h"
#include "report/wording.h"
#include "support/names.h"
#include "support/utf8.h"

namespace tinyfuse {
namespace {

constexpr int kMargin = 44;  // on each side, for the arrows that pass groups by
constexpr int kColumns = 5;
constexpr int kNodeWidth = 108;
constexpr int kNodeHeight = 32;
constexpr int kAcross = kNodeWidth + 16;
constexpr int kDown = kNodeHeight + 10;
constexpr int kBoxWidth = kColumns * kAcross + 4;
constexpr int kTitleHeight = 26;
constexpr int kGap = 36;  // between boxes: two lines on their boundary

// The end of a name says most. It is cut at a dot if it has one.
std::string last_characters(const std::string& text, int most) {
  int left = static_cast<int>(count_characters(text));
  if (left <= most) return text;
  size_t at = 0;
  for (; !starts_character(text[at]) || left >= most; ++at)
    left -= starts_character(text[at]) ? 1 : 0;
  const size_t dot = text.find('.', at);
  return "…" + text.substr(dot < text.size() - 1 ? dot + 1 : at);
}

struct Point {
  int x;
  int y;
};

struct Box {
  int top;
  int height;
};

// A node is one column after the last that it reads. Columns wrap into bands.
std::vector<Point> place_nodes(const std::vector<ComputedNode>& nodes) {
  std::map<std::string, int> column_of;
  std::map<int, int> filled;
  std::vector<Point> cells;
  for (const ComputedNode& node : nodes) {
    int column = 0;
    for (const std::string& read : node.reads) {
      if (column_of.contains(read)) column = std::max(column, column_of[read] + 1);
    }
    column_of[node.name] = column;
    cells.push_back({column, filled[column]++});
  }
  std::vector<int> first_row(filled.size() / kColumns + 2);
  for (const auto& [column, rows] : filled) {
    int& next = first_row[column / kColumns + 1];
    next = std::max(next, first_row[column / kColumns] + rows);
  }
  for (Point& cell : cells)
    cell = {10 + cell.x % kColumns * kAcross,
            kTitleHeight + (first_row[cell.x / kColumns] + cell.y) * kDown};
  return cells;
}

Markup draw_nodes(const std::vector<ComputedNode>& nodes, const std::vector<Point>& places) {
  Markup arrows;
  Markup shapes;
  std::map<std::string, Point> drawn;
  for (size_t i = 0; i < nodes.size(); ++i) {
    const auto [x, y] = places[i];
    for (const std::string& read : nodes[i].reads) {
      if (!drawn.contains(read)) continue;
      const Point from = drawn[read];
      // Only the next column is reached from the side. Others go under the nodes between.
      arrows +=
          x == from.x + kAcross
              ? markup(R"(<path class="edge" d="M{} {}C{} {} {} {} {} {}"/>)", from.x + kNodeWidth,
                       from.y + kNodeHeight / 2, x - 8, from.y + kNodeHeight / 2, x - 14,
                       y + kNodeHeight / 2, x, y + kNodeHeight / 2)
              : markup(R"(<path class="edge" d="M{} {}v5H{}V{}H{}"/>)", from.x + kNodeWidth / 2,
                       from.y + kNodeHeight, x - 8, y + kNodeHeight / 2, x);
    }
    drawn[nodes[i].name] = places[i];
    shapes += markup(R"svg(<g class="node{}" transform="translate({} {})"><title>{}</title>)svg"
                     R"(<rect width="{}" height="{}" rx="4"/><text x="6" y="13">{}</text>)"
                     R"(<text class="faint" x="6" y="26">{}</text></g>)",
                     nodes[i].is_shared ? " shared" : "", x, y, to_string(nodes[i]), kNodeWidth,
                     kNodeHeight, last_characters(without_layer(nodes[i].name), 16),
                     last_characters(fmt::format("{}", fmt::join(nodes[i].ops, ", ")), 16));
  }
  return arrows += shapes;
}

class GraphDrawer {
 public:
  GraphDrawer(const Report& report, const Grouping& grouping)
      : report_(report), grouping_(grouping), buffers_(report.program().buffers) {}

  Markup draw() {
    add_terminal(Storage::input);
    for (const Entry& group : grouping_.groups) add_group(group);
    add_terminal(Storage::output);
    add_flows();
    return markup(
        R"(<svg class="graph" viewBox="0 0 {} {}" role="img" aria-label="The graph"><defs>)"
        R"(<marker id="tip" viewBox="0 0 6 6" refX="6" refY="3" markerWidth="6" markerHeight="6" )"
        R"(markerUnits="userSpaceOnUse" orient="auto"><path d="M0 0 6 3 0 6z"/></marker>)"
        "</defs>{}</svg>",
        kBoxWidth + 2 * kMargin, bottom_ + 2, body_);
  }

 private:
  // Of the compiler's own inputs and outputs, only the tokens are drawn.
  bool is_terminal(int buffer, Storage storage) const {
    const std::string& name = buffers_[buffer].name;
    const bool is_own = name.starts_with('$') && name != step::kIds && name != step::kNext &&
                        name != step::kTargets;
    return buffers_[buffer].storage == storage && !is_own;
  }

  int add_box(int height, int gap) {
    boxes_.push_back({bottom_ + gap, height});
    bottom_ += gap + height;
    return boxes_.back().top;
  }

  void add_terminal(Storage storage) {
    std::vector<std::string> names;
    for (int i = 0; i < buffers_.size(); ++i) {
      const std::string& name = buffers_[i].name;
      if (is_terminal(i, storage)) names.push_back(name.substr(name.starts_with('$') ? 1 : 0));
    }
    const int top = add_box(22, boxes_.empty() ? 2 : kGap / 2);
    body_ += markup(R"(<rect class="terminal" x="{}" y="{}" width="{}" height="22" rx="11"/>)"
                    R"(<text x="{}" y="{}"><tspan class="faint">{}</tspan> {}</text>)",
                    kMargin, top, kBoxWidth, kMargin + 12, top + 15, name_of(storage),
                    last_characters(fmt::format("{}", fmt::join(names, ", ")), 84));
  }

  void add_group(const Entry& group) {
    const Launch& launch = *group.launch;
    const std::vector<Point> places = place_nodes(launch.nodes);
    int height = kTitleHeight;
    for (const Point& place : places) height = std::max(height, place.y + kDown);
    const int top = add_box(height, launch.boundary.empty() ? kGap / 2 : kGap);
    const size_t number = boxes_.size() - 1;
    body_ += markup(R"(<foreignObject x="{}" y="{}" width="{}" height="{}">)"
                    R"(<p class="boundary" title="{}"><span>{}</span></p></foreignObject>)",
                    kMargin + 36, top - kGap, kBoxWidth - 36, launch.boundary.empty() ? 0 : kGap,
                    launch.boundary, launch.boundary);
    body_ +=
        markup(R"svg(<a href="#kernel-{}" class="group {}"><g transform="translate({} {})">)svg"
               R"(<rect class="outline" width="{}" height="{}" rx="7"/>)"
               R"(<text class="title" x="10" y="17">{} · {}{}</text>)"
               R"(<text class="faint end" x="{}" y="17">{}</text>{}</g></a>)",
               number, group.kernel->kind, kMargin, top, kBoxWidth, height, number,
               last_characters(launch.name, 30),
               group.cost.count > 1 ? fmt::format(" × {}", group.cost.count) : "", kBoxWidth - 10,
               group.kernel->schedule, draw_nodes(launch.nodes, places));
  }

  // The buffers that pass from one box to another.
  std::map<std::pair<size_t, size_t>, std::set<std::string>> find_flows() const {
    std::map<std::pair<size_t, size_t>, std::set<std::string>> flows;
    std::map<int, size_t> writer;
    const auto add = [&](size_t from, size_t to, int buffer) {
      const int64_t bytes = evaluate(byte_count(buffers_[buffer].type), report_.selection.sizes);
      flows[{from, to}].insert(fmt::format("{}: {}", without_layer(buffers_[buffer].name),
                                           abbreviate(static_cast<double>(bytes), "B")));
    };
    for (size_t i = 0; i < report_.parts().size(); ++i) {
      const Launch& launch = *report_.parts()[i].launch;
      const size_t box = grouping_.group_of[i] + 1;
      for (const int buffer : buffers_of(launch)) {
        if (std::ranges::count(launch.writes, buffer) > 0) {
          writer[buffer] = box;
          if (is_terminal(buffer, Storage::output)) add(box, boxes_.size() - 1, buffer);
        } else if (writer.contains(buffer) || is_terminal(buffer, Storage::input)) {
          add(writer[buffer], box, buffer);
        }
      }
    }
    return flows;
  }

  // An arrow that skips boxes goes down the left. One to a later layer goes back up the right.
  void add_flows() {
    for (const auto& [ends, names] : find_flows()) {
      const auto [from, to] = ends;
      const int start = boxes_[from].top + boxes_[from].height;
      const int end = boxes_[to].top;
      const int reach = std::min(12 + 6 * static_cast<int>(from < to ? to - from : from - to), 54);
      const int side = from < to ? kMargin : kMargin + kBoxWidth;
      const int bulge = from < to ? side - reach : side + reach;
      const std::string path = to == from + 1 ? fmt::format("M{} {}V{}", kMargin + 22, start, end)
                                              : fmt::format("M{0} {2}C{1} {2} {1} {3} {0} {3}",
                                                            side, bulge, start - 10, end + 12);
      body_ += markup(R"(<path class="edge flow{}" d="{}"><title>{}</title></path>)",
                      from < to ? "" : " again", path, fmt::format("{}", fmt::join(names, "\n")));
    }
  }

  const Report& report_;
  const Grouping& grouping_;
  const std::vector<Buffer>& buffers_;
  std::vector<Box> boxes_;  // the inputs, each group, and the outputs
  int bottom_ = 0;
  Markup body_;
};

}  // namespace

Markup draw_graph(const Report& report, const Grouping& grouping) {
  return GraphDrawer(report, grouping).draw();
}

}  // namespace tinyfuse
