// Draws the roofline and the memory plan, on axes of one size.
#include <algorithm>
#include <cmath>
#include <map>

#include "report/drawings.h"
#include "report/wording.h"

namespace tinyfuse {
namespace {

constexpr double kLeft = 78;
constexpr double kRight = 590;
constexpr double kTop = 12;
constexpr double kBottom = 232;

struct Axis {
  double low;
  double high;
  double from;  // where `low` is drawn
  double to;
  bool is_logarithmic = false;

  double at(double value) const {
    const double part = is_logarithmic ? std::log(value / low) / std::log(high / low)
                                       : (value - low) / (high - low);
    return from + part * (to - from);
  }

  // Powers of ten, or about five round whole numbers.
  std::vector<double> ticks() const {
    double step = std::pow(10, std::floor(std::log10(std::max((high - low) / 4, 1.0))));
    step *= high - low > 16 * step ? 5 : high - low > 8 * step ? 2 : 1;
    std::vector<double> values = {low};
    while (true) {
      const double next = is_logarithmic ? values.back() * 10 : values.back() + step;
      if (next > high * 1.001) return values;
      values.push_back(next);
    }
  }
};

// Whole decades that hold all of the values.
Axis logarithmic(const std::vector<double>& values, double from, double to) {
  const auto [least, most] = std::ranges::minmax(values);
  return {std::pow(10, std::floor(std::log10(least / 1.3))),
          std::pow(10, std::ceil(std::log10(most * 1.3))), from, to, true};
}

Markup draw_plot(const char* kind, const Axis& x, const char* x_title, const Axis& y,
                 const std::string& y_unit, const Markup& marks) {
  Markup grid;
  for (const double value : x.ticks()) {
    grid += markup(R"(<path class="grid" d="M{0:.1f} {1}V{2}"/>)"
                   R"(<text class="faint middle" x="{0:.1f}" y="{3}">{4}</text>)",
                   x.at(value), kTop, kBottom, kBottom + 15, abbreviate(value));
  }
  for (const double value : y.ticks()) {
    grid += markup(R"(<path class="grid" d="M{0} {1:.1f}H{2}"/>)"
                   R"(<text class="faint end" x="{3}" y="{1:.1f}" dy="3">{4}</text>)",
                   kLeft, y.at(value), kRight, kLeft - 6, abbreviate(value, y_unit));
  }
  return markup(R"(<svg class="{0}" viewBox="0 0 610 268" role="img" aria-label="The {0} plot">{1})"
                R"(<text class="faint middle" x="{2}" y="263">{3}</text>{4}</svg>)",
                kind, grid, (kLeft + kRight) / 2, x_title, marks);
}

// In a second. Unless it was measured, that is the most that the card could do.
double flop_rate(const Entry& group, const Roofline& roofline) {
  const Cost& cost = group.cost;
  if (cost.microseconds.value_or(0) > 0) return 1e6 * cost.flops / cost.microseconds.value_or(1);
  return 1e6 * std::min(cost.intensity() * roofline.bytes, roofline.flops_for(*group.kernel));
}

struct Place {
  double x;
  double y;
};

// For a point's number: the nearest place under it that no other point or number has.
Place find_free_place(const Place& point, const std::vector<Place>& taken) {
  constexpr double kApart = 16;
  for (int down = 1; down <= 6; ++down) {
    for (const int across : {0, 1, -1, 2}) {
      const Place place{point.x + across * kApart, point.y + down * kApart};
      const auto is_near = [&](const Place& other) {
        return std::hypot(other.x - place.x, other.y - place.y) < kApart - 0.5;
      };
      if (place.x < kRight && place.y < kBottom && std::ranges::none_of(taken, is_near))
        return place;
    }
  }
  return point;
}

// When a buffer is in use, and which group writes it.
struct Lifetime {
  size_t first;
  size_t last;
  size_t group;
};

}  // namespace

Markup draw_roofline(const Roofline& roofline, const std::vector<Entry>& groups) {
  std::vector<double> intensities = {1, roofline.tensor_flops / roofline.bytes};
  std::vector<double> rates = {1e6 * roofline.tensor_flops};
  for (const Entry& group : groups) {
    if (group.cost.intensity() <= 0) continue;
    intensities.push_back(group.cost.intensity());
    rates.push_back(flop_rate(group, roofline));
  }
  const Axis x = logarithmic(intensities, kLeft, kRight);
  rates.push_back(1e6 * roofline.bytes * x.low);
  const Axis y = logarithmic(rates, kBottom, kTop);
  Markup marks;
  for (const auto& [flops, name] : {std::pair(roofline.tensor_flops, "tensor cores"),
                                    std::pair(roofline.plain_flops, "plain threads")}) {
    marks += markup(R"(<path class="roof" d="M{0} {1:.1f}L{2:.1f} {3:.1f}H{4}"/>)"
                    R"(<path class="guide" d="M{0} {3:.1f}H{2:.1f}"/>)"
                    R"(<text class="faint" x="{0}" y="{3:.1f}" dx="4" dy="-4">{5}, {6}</text>)",
                    kLeft, y.at(1e6 * roofline.bytes * x.low), x.at(flops / roofline.bytes),
                    y.at(1e6 * flops), kRight, name, abbreviate(1e6 * flops, "FLOP/s"));
  }
  const auto place_of = [&](const Entry& group) {
    return Place{x.at(group.cost.intensity()), y.at(flop_rate(group, roofline))};
  };
  Markup badges;
  std::vector<Place> taken;
  for (const Entry& group : groups) {
    if (group.cost.intensity() > 0) taken.push_back(place_of(group));
  }
  for (size_t i = 0; i < groups.size(); ++i) {
    const Entry& group = groups[i];
    if (group.cost.intensity() <= 0) continue;
    const double rate = flop_rate(group, roofline);
    const Place point = place_of(group);
    const Place badge = taken.emplace_back(find_free_place(point, taken));
    marks += markup(R"(<path class="leader {}" d="M{:.1f} {:.1f}L{:.1f} {:.1f}"/>)"
                    R"(<circle class="dot {}" cx="{:.1f}" cy="{:.1f}" r="2.5"/>)",
                    group.kernel->kind, point.x, point.y, badge.x, badge.y, group.kernel->kind,
                    point.x, point.y);
    badges += markup(R"(<a href="#kernel-{0}" class="badge {1}">)"
                     R"svg(<g transform="translate({2:.1f} {3:.1f})">)svg"
                     R"(<title>{4}: {5} flops a byte, {6}</title><circle r="7.5"/>)"
                     R"(<text class="middle" y="3">{0}</text></g></a>)",
                     i + 1, group.kernel->kind, badge.x, badge.y, group.launch->name,
                     abbreviate(group.cost.intensity()), abbreviate(rate, "FLOP/s"));
  }
  marks += badges;
  return draw_plot("roofline", x, "flops for each byte through HBM, predicted", y, "FLOP/s", marks);
}

Markup draw_memory(const Report& report, const Grouping& grouping) {
  const Program& program = report.program();
  const auto value = [&](const Size& size) {
    return static_cast<double>(evaluate(size, report.selection.sizes));
  };
  std::map<int, Lifetime> lifetimes;
  for (size_t i = 0; i < report.parts().size(); ++i) {
    for (const int buffer : buffers_of(*report.parts()[i].launch))
      lifetimes.try_emplace(buffer, Lifetime{i, i, grouping.group_of[i]}).first->second.last = i;
  }
  // The persistent kernel's exchange is drawn above the arena.
  const double arena = value(program.arena_bytes);
  const Axis x{0, static_cast<double>(report.parts().size()), kLeft, kRight};
  const Axis y{0, arena + value(program.exchange_bytes), kBottom, kTop};
  Markup marks;
  for (const auto& [index, life] : lifetimes) {
    const Buffer& buffer = program.buffers[index];
    const bool is_exchanged = buffer.storage == Storage::exchange;
    if (buffer.storage != Storage::arena && !is_exchanged) continue;
    const double bytes = is_exchanged
                             ? value(element_count(buffer.type.shape)) * 8 / buffer.per_word
                             : value(byte_count(buffer.type));
    const double offset = value(buffer.offset) + (is_exchanged ? arena : 0);
    const double left = x.at(static_cast<double>(life.first));
    marks += markup(
        R"(<a href="#kernel-{}" class="buffer {}"><rect x="{:.2f}" y="{:.2f}" width="{:.2f}" )"
        R"(height="{:.2f}"><title>{}: {}, {}</title></rect></a>)",
        life.group + 1, grouping.groups[life.group].kernel->kind, left, y.at(offset + bytes),
        x.at(static_cast<double>(life.last + 1)) - left,
        std::max(y.at(offset) - y.at(offset + bytes), 0.5), buffer.name, to_string(buffer.type),
        abbreviate(bytes, "B"));
  }
  if (y.high == 0 || marks.text.empty()) return {};
  return draw_plot("memory", x, report.is_staged() ? "stages, in order" : "launches, in order", y,
                   "B", marks);
}

}  // namespace tinyfuse
